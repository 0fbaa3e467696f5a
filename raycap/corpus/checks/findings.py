"""The faults of a corpus that its tables and listings show, each with its place."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations, zip_longest
from typing import Any

import numpy as np

from raycap.corpus.columnar.arrays import matching, positions
from raycap.corpus.columnar.column import Column
from raycap.corpus.columnar.texts import Texts
from raycap.corpus.corpus import Corpus, Split
from raycap.corpus.tables.labels import TASKS, Origin
from raycap.errors import sample

FAULTS = {
    "missing": "IDs with no image file",
    "extra": "images that no table lists, and that are left out",
    "no_concepts": "IDs with no row in the concepts table, or no known label",
    "no_captions": "IDs with no row in the captions table",
    "empty_caption": "empty captions",
    "duplicate": "repeated IDs",
    "shared_id": "IDs in both splits",
    "shared_group": "images whose patient or article is in both splits",
    "identical": "identical images in both splits",
    "copy": "images that are identical to another in the split",
    "unnamed": "CUIs with no name",
    "unreadable": "images that cannot be read",
    "blank": "images that decode nearly blank",
}
_OF_FILES = ("extra", "identical", "copy", "unreadable", "blank")


@dataclass(slots=True)
class Finding:
    kind: str
    split: str
    """Or two, as in "train and test"."""
    subject: str
    """An ID, or a CUI."""
    message: str
    file: str | None = None
    line: int | None = None
    """In Parquet, the row."""


class Places:
    """Looks up the row of an ID. Its index is made on first use, since most corpora have no fault."""

    def __init__(self) -> None:
        self._lines: dict[int, dict[str, int]] = {}

    def of(self, split: Split, key: str, role: str | None = None) -> tuple[str | None, int | None]:
        for origin in split.origins:
            if role is None or role in origin.roles:
                if id(origin) not in self._lines:
                    self._lines[id(origin)] = dict(zip(origin.ids, origin.lines, strict=True))
                if line := self._lines[id(origin)].get(key):
                    return origin.file, line
        return None, None


def summaries(findings: Iterable[Finding]) -> list[str]:
    """One line for each kind of fault in each split."""
    subjects = defaultdict[tuple[str, str], list[Any]](list)
    for finding in findings:
        # Many DICOM files are named IM0001.
        is_of_file = finding.file and finding.line is None and finding.kind in _OF_FILES
        subjects[finding.split, finding.kind].append(finding.file if is_of_file else finding.subject)
    return [
        f"{split}: {len(found):,} {FAULTS[kind]}: {sample(found)}"
        for (split, kind), found in subjects.items()
    ]


def table_findings(corpus: Corpus, places: Places) -> Iterator[Finding]:
    for name, split in corpus.splits.items():
        yield from _of_split(name, split, places)


def shared_findings(corpus: Corpus, places: Places) -> Iterator[Finding]:
    for (first, one), (second, other) in combinations(corpus.splits.items(), 2):
        both = f"{first} and {second}"
        for key in shared_ids(one, other):
            yield Finding("shared_id", both, key, f"{key} is in {both}", *places.of(other, key))
        for key in of_shared_patients(one, other):
            message = f"the patient or article of {key} is in {both}"
            place = max(places.of(other, key, "group"), places.of(other, key), key=lambda each: bool(each[0]))
            yield Finding("shared_group", both, key, message, *place)


def shared_ids(one: Split, other: Split) -> list[str]:
    few, many = sorted((one.file_table.ids, other.file_table.ids), key=len)
    return sorted(many.at(np.flatnonzero(positions(many.array, few.array) >= 0)))


def of_shared_patients(one: Split, other: Split) -> list[str]:
    """The images of `other` whose patient or article `one` has too."""
    met = set((one.patients or {}).values())
    return [key for key, patient in (other.patients or {}).items() if patient in met]


def repeats(corpus: Corpus) -> Iterator[Finding]:
    origins: dict[int, tuple[str, Origin]] = {}
    for name, split in corpus.splits.items():
        for origin in split.origins:
            origins.setdefault(id(origin), (name, origin))
    for name, origin in origins.values():
        for key, line, earlier in origin.repeats:
            yield Finding("duplicate", name, key, f"the ID {key} is on {earlier} already", origin.file, line)


def unnamed_concepts(corpus: Corpus, places: Places) -> Iterator[Finding]:
    """Each at the first row that has it. A corpus with no names at all has none."""
    first: dict[str, tuple[Split, str]] = {}
    for split in corpus.splits.values() if corpus.names else ():
        for key, cuis in (split.concepts or {}).items():
            for cui in cuis:
                first.setdefault(cui, (split, key))
    for cui in sorted(first):
        if not corpus.names.get(cui):
            yield Finding(
                "unnamed", "cui_mapping", cui, f"{cui} has no name", *places.of(*first[cui], "concepts")
            )


def _of_split(name: str, split: Split, places: Places) -> Iterator[Finding]:
    for key in split.file_table.lacking():
        yield Finding("missing", name, key, f"{key} has no image file", *places.of(split, key))
    for key, file in zip_longest(split.unlisted, split.unlisted_files):
        yield Finding("extra", name, key, f"no table lists {key}", file)
    for task in TASKS:
        if (labels := split.labels(task)) is not None:
            for key in Column.of(labels).moved_to(split.file_table.ids).lacking():
                message = f"{key} has no row in the {task} table" + ", or no known label" * (
                    task == "concepts"
                )
                yield Finding(f"no_{task}", name, key, message, *places.of(split, key))
    captions = Column.of(split.captions or {})
    assert isinstance(captions.cells, Texts)
    is_blank = matching(captions.cells.array, r"^[\s\pZ]*$")
    for key in captions.ids.at(captions.order[is_blank[captions.rows[captions.order]]]):
        message = f"the caption of {key} is empty"
        yield Finding("empty_caption", name, key, message, *places.of(split, key, "captions"))
