"""Describes a corpus and finds its faults."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from typing import Any

from raycap.corpus.corpus import Corpus, Split, load_image
from raycap.corpus.images import Unreadable
from raycap.errors import sample

_CHUNK = 1024


def table_warnings(corpus: Corpus) -> list[str]:
    """What can be told without opening an image."""
    return [
        f"{place}: {len(found):,} {fault}: {sample(found)}"
        for place, fault, keys in _table_faults(corpus)
        if (found := list(keys))
    ]


def _table_faults(corpus: Corpus) -> Iterator[tuple[str, str, Iterable[str]]]:
    for name, split in corpus.splits.items():
        yield name, "IDs with no image file", (key for key in split.ids if key not in split.files)
        yield name, "images that no table lists, and that are left out", split.unlisted
        for task, labels in (("concepts", split.concepts), ("captions", split.captions)):
            if labels is not None:
                yield (
                    name,
                    f"IDs with no row in the {task} table",
                    (key for key in split.ids if key not in labels),
                )
        yield (
            name,
            "empty captions",
            (key for key, text in (split.captions or {}).items() if not text.strip()),
        )
    for (first, one), (second, other) in combinations(corpus.splits.items(), 2):
        yield f"{first} and {second}", "IDs in both splits", sorted(set(one.ids) & set(other.ids))


def check(corpus: Corpus, on_image: Callable[[int], None] = lambda done: None) -> dict[str, Any]:
    """Opens every image. `rejects` lists those that a job would reject."""
    rejects, done = [], 0
    with ThreadPoolExecutor() as pool:
        for name, split in corpus.splits.items():
            for start in range(0, len(split.ids), _CHUNK):
                keys = split.ids[start : start + _CHUNK]
                reasons = pool.map(_fault, [corpus.fs] * len(keys), map(split.files.get, keys))
                for key, reason in zip(keys, reasons, strict=True):
                    if reason:
                        rejects.append({"split": name, "ID": key, "reason": reason})
                    on_image(done := done + 1)
    warnings = table_warnings(corpus)
    used = {
        cui for split in corpus.splits.values() for cuis in (split.concepts or {}).values() for cui in cuis
    }
    if corpus.names and (unnamed := sorted(used - corpus.names.keys())):
        warnings.append(f"cui_mapping: {len(unnamed):,} CUIs with no name: {sample(unnamed)}")
    unreadable = Counter(reject["split"] for reject in rejects)
    splits = {name: _describe(split, unreadable[name]) for name, split in corpus.splits.items()}
    return {"corpus": corpus.address, "splits": splits, "rejects": rejects, "warnings": warnings}


def _fault(fs: Any, file: Any) -> str | None:
    try:
        load_image(fs, file, 8)
    except Unreadable as reason:
        return str(reason)
    return None


def _describe(split: Split, unreadable: int) -> dict[str, Any]:
    concepts, captions = list((split.concepts or {}).values()), list((split.captions or {}).values())
    return {
        "images": len(split.ids),
        "unreadable": unreadable,
        "concept_rows": len(concepts),
        "distinct_concepts": len({cui for cuis in concepts for cui in cuis}),
        "concepts_per_image": round(statistics.fmean(map(len, concepts)), 2) if concepts else None,
        "caption_rows": len(captions),
        "median_caption_words": statistics.median(len(text.split()) for text in captions)
        if captions
        else None,
    }
