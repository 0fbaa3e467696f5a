"""Makes one row of a table's rows that have the same ID, where they leave no doubt."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raycap.corpus.columnar.arrays import in_numpy, numbers, taken, texts
from raycap.corpus.columnar.texts import Texts
from raycap.corpus.tables.concept_cells import are_flags, flag, is_blank, label_name

RowKind = Literal["box", "reader"]

_BOX = re.compile(r"(?:bbox|box)?(?:x|xmin|x1)|b?box(?:es)?|encodedpixels")
_READER = re.compile(r"(?:rad|radiologist|reader|rater|annotator|labell?er)(?:id)?")
HOW: dict[RowKind | None, str] = {
    None: "agree with its first row, and are merged with it",
    "box": "are boxes, so an image has the labels of them all",
    "reader": "are other readers', so an image has the labels that most gave it. A tie is uncertain",
}


class Merged(NamedTuple):
    cells: dict[int, pa.Array]
    """The columns, with a row for each ID."""
    clashes: list[int]
    """The rows that say something else than their ID's first, and are left out."""


def row_kind(header: Sequence[str]) -> RowKind | None:
    """What a row stands for, in a table that has several for an image."""
    names = [re.sub(r"[\W_]", "", name.lower()) for name in header]
    return (
        "box" if any(map(_BOX.fullmatch, names)) else "reader" if any(map(_READER.fullmatch, names)) else None
    )


def merged(
    cells: Mapping[int, pa.Array], firsts: np.ndarray, labels: Collection[int], kind: RowKind | None
) -> Merged:
    """`firsts` has the first row of each row's ID. `labels` are the places of the columns of labels."""
    later = np.flatnonzero(firsts != np.arange(len(firsts)))
    kept, clashes, columns = np.unique(firsts), set[int](), {}
    for at, column in cells.items():
        columns[at], own = taken(column, kept), Texts(column)
        differing = later[~in_numpy(pc.equal(taken(column, later), taken(column, firsts[later])))]
        is_flags = at in labels and are_flags(column)
        if at in labels and (kind == "box" or (kind == "reader" and is_flags)):
            groups = defaultdict(list)
            rows = np.flatnonzero(np.isin(firsts, firsts[differing]))
            for first, cell in zip(firsts[rows].tolist(), own.at(rows), strict=True):
                groups[first].append(cell)
            joined = texts(_joined(each, kind, is_flags) for each in groups.values())
            columns[at] = pc.replace_with_mask(columns[at], numbers(np.isin(kept, list(groups))), joined)
        else:
            pairs = zip(differing.tolist(), own.at(differing), own.at(firsts[differing]), strict=True)
            clashes.update(row for row, one, other in pairs if not _agree(one, other, at in labels, is_flags))
    return Merged(columns, sorted(clashes))


def _agree(one: str, other: str, is_labels: bool, is_flags: bool) -> bool:
    if is_flags:
        return (flag(one), is_blank(one)) == (flag(other), is_blank(other))
    if is_labels:
        return set(map(label_name, re.split("[;|]", one))) == set(map(label_name, re.split("[;|]", other)))
    return one.split() == other.split()


def _joined(cells: Sequence[str], kind: RowKind, is_flags: bool) -> str:
    if not is_flags:
        return ";".join(dict.fromkeys(cells))
    said = {flag(cell): cell for cell in cells if not is_blank(cell)}
    if kind == "box" or len(said) < 2:
        return next((said[value] for value in (1, -1, None, 0) if value in said), "")
    (value, most), (_, second) = Counter(flag(cell) for cell in cells if not is_blank(cell)).most_common(2)
    return said[value] if most > second else "-1"
