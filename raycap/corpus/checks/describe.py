"""Describes a corpus and finds its faults."""

import hashlib
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Any

from raycap.corpus.checks.findings import (
    Finding,
    Places,
    repeats,
    summaries,
    table_findings,
    unnamed_concepts,
)
from raycap.corpus.corpus import Corpus, ImageFile, Split, image_content, in_stored_order
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import upright
from raycap.corpus.layouts.parquet_images import Cell

_CHUNK = 1024


def table_warnings(corpus: Corpus) -> list[str]:
    """What can be told without opening an image."""
    return summaries(table_findings(corpus, Places()))


def check(corpus: Corpus, on_image: Callable[[int], None] = lambda done: None) -> dict[str, Any]:
    """Opens every image. `rejects` lists those that a job would reject, and `findings` every fault."""
    places, rejects, unreadable, identical = Places(), [], [], []
    first_seen: dict[bytes, tuple[str, str]] = {}

    def place_of(split: Split, key: str) -> tuple[str | None, int | None]:
        file = split.files[key]
        return places.of(split, key) if isinstance(file.inside, Cell) else (file.shown(corpus.fs), None)

    for name, key, outcome in _opened(corpus, on_image):
        split = corpus.splits[name]
        if isinstance(outcome, str):
            rejects.append({"split": name, "ID": key, "reason": outcome})
            if key in split.files:
                unreadable.append(Finding("unreadable", name, key, outcome, *place_of(split, key)))
        elif (twin := first_seen.setdefault(outcome, (name, key)))[0] != name:
            message = f"{key} in {name} has the same pixels as {twin[1]} in {twin[0]}"
            identical.append(
                Finding("identical", f"{twin[0]} and {name}", key, message, *place_of(split, key))
            )
    warned = [*table_findings(corpus, places), *identical, *unnamed_concepts(corpus, places)]
    counts = Counter(reject["split"] for reject in rejects)
    return {
        "corpus": corpus.address,
        "splits": {name: _describe(split, counts[name]) for name, split in corpus.splits.items()},
        "rejects": rejects,
        "warnings": summaries(warned),
        "notes": corpus.notes,
        "findings": list(map(asdict, (*repeats(corpus), *unreadable, *warned))),
    }


def _opened(corpus: Corpus, on_image: Callable[[int], None]) -> Iterator[tuple[str, str, bytes | str]]:
    done = 0
    with ThreadPoolExecutor() as pool:
        for name, split in corpus.splits.items():
            order, outcomes = in_stored_order(split.files, split.ids), {}
            for start in range(0, len(order), _CHUNK):
                keys = order[start : start + _CHUNK]
                found = pool.map(partial(_digest_or_fault, corpus.fs), map(split.files.get, keys))
                for key, outcome in zip(keys, found, strict=True):
                    outcomes[key] = outcome
                    on_image(done := done + 1)
            yield from ((name, key, outcomes[key]) for key in split.ids)


def _digest_or_fault(fs: Any, file: ImageFile | None) -> bytes | str:
    """A digest of the pixels, so that a copy in another format or with other metadata is found too."""
    try:
        image = upright(image_content(fs, file))
    except Unreadable as reason:
        return str(reason)
    digest = hashlib.sha256(repr(image.size).encode())
    bands = [band.tobytes() for band in image.split()]
    for band in bands[:1] if bands.count(bands[0]) == len(bands) else bands:
        digest.update(band)
    return digest.digest()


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
