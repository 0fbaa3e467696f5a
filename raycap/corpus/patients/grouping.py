"""Joins the images that share any identifier into one patient, across all the splits.

A value that nine in ten images have, and at least ten, is an anonymiser's placeholder and names nobody.
Neither does a folder or a PatientID that would join over a tenth of a column's patients, and over ten.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from raycap.corpus.columnar.arrays import encoded
from raycap.corpus.columnar.column import Column
from raycap.corpus.columnar.texts import Texts
from raycap.corpus.corpus import Split
from raycap.corpus.patients.identifiers import KINDS, WEAK, Kind, digest, key_of, spelled
from raycap.corpus.patients.sources import Source
from raycap.errors import sample

_PLACES: dict[Kind, str] = {
    "column": "a column",
    "header": "the DICOM PatientID",
    "folder": "their paths",
    "group": "a column",
    "name": "the DICOM PatientName",
    "study": "their study",
    "study_uid": "their study",
}
# An anonymiser may give every file one value. So may a few real images of one patient have one number.
_NEARLY_ALL, _MORE_THAN_A_FEW = 0.9, 10
# A table may number one patient anew at each visit, but hardly with a tenth of all its numbers.
_TOO_LARGE_A_SHARE = 0.1


class Patients(NamedTuple):
    numbers: dict[str, np.ndarray]
    """By split, each image's patient, or -1."""
    names: Texts
    """Each patient's first identifier. It decides a made split, and must not be kept."""
    groups: Texts
    """The same where a table gives it, and else its digest."""
    digests: Texts
    """Of all of each patient's identifiers."""
    places: list[str]
    """Where they were found, in words."""
    notes: list[str]

    def column(self, name: str, split: Split, cells: Texts) -> Column[str] | None:
        return Column(split.file_table.ids, cells, self.numbers[name]) or None


class _Found(NamedTuple):
    """The identifiers of one kind. An image may have several, or none."""

    rows: np.ndarray
    """Among the images of all splits."""
    codes: np.ndarray
    names: dict[str, str]
    """By code, each key with its spelling."""


def patients_of(splits: Mapping[str, Split], sources: Mapping[str, Sequence[Source]]) -> Patients:
    *starts, total = np.cumsum([0, *(len(split.ids) for split in splits.values())]).tolist()
    nodes: dict[tuple[Kind | None, str], int] = {}
    spellings: dict[int, tuple[Kind, str]] = {}
    firsts, links, notes, places = np.full(total, -1), list[tuple[int, int]](), list[str](), list[str]()
    is_named, in_table = np.zeros(total, bool), np.full(total, -1)
    for kind in KINDS:
        columns = [
            (start, column)
            for start, name in zip(starts, splits, strict=True)
            for own, column in sources[name]
            if own == kind
        ]
        rows, codes, names = found = _of_kind(columns)
        kept = ~is_named[rows] if kind in WEAK else np.ones(len(rows), bool)
        if (placeholder := _placeholder(kind, found)) is not None:
            kept &= codes != placeholder
            notes += [_ignored(kind, len(np.unique(rows[codes == placeholder])))] * (kind not in WEAK)
        if kind in ("header", "folder") and (crowded := kept & _is_crowded(found, in_table)).any():
            kept &= ~crowded
            notes.append(
                f"{len(np.unique(rows[crowded])):,} images go by the table's patients alone, since "
                f"{_PLACES[kind]} would make one patient of many of those."
            )
        rows, codes, keys = rows[kept], codes[kept], list(names)
        if kind == "header":
            alike = np.array([nodes.get(("column", key), -1) for key in keys], int)
            notes += _at_odds(splits, rows, alike[codes], in_table[rows])
        own = np.full(len(keys), -1)
        for code in np.unique(codes).tolist():
            own[code] = node = nodes.setdefault((kind, keys[code]), len(nodes))
            spellings[node] = kind, names[keys[code]]
        is_first = firsts[rows] < 0
        for code in () if kind in WEAK else np.unique(codes[is_first]).tolist():
            links.append((own[code], nodes.setdefault((None, keys[code]), len(nodes))))
        firsts[rows[is_first]] = own[codes[is_first]]
        links += np.unique(np.stack([firsts[rows], own[codes]], 1), axis=0).tolist()
        in_table = firsts.copy() if kind == "column" else in_table
        is_named[rows] |= kind not in WEAK
        places += [_PLACES[kind]] * bool(is_first.any())
    members: dict[int, list[int]] = {}
    for node, root in enumerate(_roots(len(nodes), links)):
        members.setdefault(root, []).append(node)
    numbers, listed = np.full(len(nodes) + 1, -1, np.int32), list(nodes)
    for number, own_nodes in enumerate(members.values()):
        numbers[own_nodes] = number
    best = [
        min(
            (spellings[node] for node in each if node in spellings),
            key=lambda it: (KINDS.index(it[0]), it[1]),
        )
        for each in members.values()
    ]
    return Patients(
        dict(zip(splits, np.split(numbers[firsts], starts[1:]), strict=True)),
        Texts(name for _, name in best),
        Texts(name if kind in ("column", "group") else digest(kind, name) for kind, name in best),
        Texts(" ".join(sorted(digest(*listed[node]) for node in each)) for each in members.values()),
        list(dict.fromkeys(places)),
        notes,
    )


def _of_kind(columns: Sequence[tuple[int, Column[str]]]) -> _Found:
    """Each column comes with the first row of its split."""
    codes: dict[str, int] = {}
    names: dict[str, str] = {}
    all_rows, all_codes = [np.zeros(0, int)], [np.zeros(0, int)]
    for start, column in columns:
        assert isinstance(column.cells, Texts)
        distinct, places = encoded(column.cells.array)
        own = np.full(len(distinct), -1)
        for place, name in enumerate(map(spelled, distinct)):
            if name:
                own[place] = codes.setdefault(key := key_of(name), len(codes))
                names[key] = min(name, names.get(key, name))
        rows = np.flatnonzero(column.rows >= 0)
        found = own[places[column.rows[rows]]]
        all_rows.append(start + rows[found >= 0])
        all_codes.append(found[found >= 0])
    return _Found(np.concatenate(all_rows), np.concatenate(all_codes), names)


def _placeholder(kind: Kind, found: _Found) -> int | None:
    counts = np.bincount(found.codes, minlength=1)
    least = max(1 if kind in WEAK else _MORE_THAN_A_FEW, _NEARLY_ALL * len(found.codes))
    return int(counts.argmax()) if counts.max() >= least and kind != "group" else None


def _is_crowded(found: _Found, in_table: np.ndarray) -> np.ndarray:
    """Such as the folder `pt1` of a download in parts, or a PatientID that one site gives all files."""
    patients = in_table[found.rows]
    if not (is_listed := patients >= 0).any():
        return is_listed
    pairs = np.unique(np.stack([found.codes[is_listed], patients[is_listed]], 1), axis=0)
    most = max(_TOO_LARGE_A_SHARE * len(np.unique(in_table)), _MORE_THAN_A_FEW)
    return np.asarray(np.bincount(pairs[:, 0], minlength=len(found.names))[found.codes] > most)


def _at_odds(
    splits: Mapping[str, Split], rows: np.ndarray, in_header: np.ndarray, in_table: np.ndarray
) -> Iterator[str]:
    """Unless most agree, the table numbers the patients in a way of its own."""
    odd = rows[(in_table >= 0) & (in_header != in_table)]
    if 0 < len(odd) < np.count_nonzero(in_table >= 0) / 2:
        ids = [key for split in splits.values() for key in split.ids]
        yield (
            f"For {len(odd):,} IDs, the table names another patient than the DICOM PatientID does, so they "
            f"may have another patient's labels: {sample([ids[row] for row in odd])}"
        )


def _ignored(kind: Kind, images: int) -> str:
    return f"{images:,} images have one patient by {_PLACES[kind]}, so that value is taken for a placeholder."


def _roots(count: int, links: Sequence[tuple[int, int]]) -> Iterator[int]:
    """For each node, one that it shares with all that it is linked to."""
    parents = list(range(count))

    def root(node: int) -> int:
        while (parent := parents[node]) != node:
            parents[node] = node = parents[parent]
        return node

    for one, other in links:
        parents[root(one)] = root(other)
    return map(root, range(count))
