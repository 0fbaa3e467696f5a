"""Describes a corpus and finds its faults."""

import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from raycap.corpus.checks.every_image import opened
from raycap.corpus.checks.findings import (
    Finding,
    Places,
    repeats,
    shared_findings,
    summaries,
    table_findings,
    unnamed_concepts,
)
from raycap.corpus.columnar.arrays import release_unused
from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.corpus import Corpus, Split
from raycap.corpus.images.windows import Windows
from raycap.corpus.layouts.parquet_images import Cell


def table_warnings(corpus: Corpus) -> list[str]:
    """What can be told without opening an image, and is not about what two splits share."""
    warnings = summaries(table_findings(corpus, Places()))
    release_unused()
    return warnings


def check(
    corpus: Corpus, on_image: Callable[[int], None] = lambda done: None, window: Windows | None = None
) -> dict[str, Any]:
    """Opens every image. `rejects` lists those that a job would reject, and `findings` every fault."""
    places, rejects, faults = Places(), [], []
    first_seen: dict[bytes, tuple[str, str]] = {}

    def place_of(split: Split, key: str, file: ImageFile) -> tuple[str | None, int | None]:
        return places.of(split, key) if isinstance(file.inside, Cell) else (file.shown(corpus.fs), None)

    for name, key, seen in opened(corpus, on_image, window):
        split = corpus.splits[name]
        if reasons := [each.fault for each in seen if each.fault] if seen else ["no image file"]:
            rejects.append({"split": name, "ID": key, "reason": reasons[0]})
        # A series may well begin and end in air, so a study is blank only if all of its images are.
        if seen and all(each.is_blank for each in seen):
            message = f"{key} decodes nearly blank"
            faults.append(Finding("blank", name, key, message, *place_of(split, key, seen[0].file)))
        for file, digest, is_blank, fault, _ in seen:
            if fault:
                faults.append(Finding("unreadable", name, key, fault, *place_of(split, key, file)))
            elif is_blank and len(seen) > 1:
                continue
            elif (twin := first_seen.setdefault(digest, (name, key)))[0] != name:
                message = f"{key} in {name} has the same pixels as {twin[1]} in {twin[0]}"
                both = f"{twin[0]} and {name}"
                faults.append(Finding("identical", both, key, message, *place_of(split, key, file)))
            elif twin[1] != key and not is_blank:
                message = f"{key} has the same pixels as {twin[1]}, which is in {name} too"
                faults.append(Finding("copy", name, key, message, *place_of(split, key, file)))
    unreadable = [each for each in faults if each.kind == "unreadable"]
    of_pixels = [each for each in faults if each.kind != "unreadable"]
    warned = [
        *table_findings(corpus, places),
        *shared_findings(corpus, places),
        *of_pixels,
        *unnamed_concepts(corpus, places),
    ]
    counts = Counter(reject["split"] for reject in rejects)
    return {
        "corpus": corpus.address,
        "splits": {name: _describe(split, counts[name]) for name, split in corpus.splits.items()},
        "rejects": rejects,
        "without_pixels": len(corpus.without_pixels),
        "warnings": summaries(warned),
        "notes": corpus.notes,
        "findings": list(map(asdict, (*repeats(corpus), *unreadable, *warned))),
    }


def _describe(split: Split, unreadable: int) -> dict[str, Any]:
    concepts, captions = list((split.concepts or {}).values()), list((split.captions or {}).values())
    sizes = {"images": len(split.ids)}
    if split.views is not None:
        sizes = {"studies": len(split.ids), "images": sum(map(len, split.views.values()))}
    return {
        **sizes,
        "unreadable": unreadable,
        "concept_rows": len(concepts),
        "distinct_concepts": len({cui for cuis in concepts for cui in cuis}),
        "concepts_per_image": round(statistics.fmean(map(len, concepts)), 2) if concepts else None,
        "caption_rows": len(captions),
        "median_caption_words": statistics.median(len(text.split()) for text in captions)
        if captions
        else None,
    }
