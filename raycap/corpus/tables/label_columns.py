"""Reads a column of 1, 0, -1 and blank for each label, and decides which cells say nothing."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raycap.corpus.columnar.arrays import encoded, matching
from raycap.corpus.columnar.column import Lists, Names
from raycap.corpus.tables.columns import CUI_HEADERS, Columns
from raycap.corpus.tables.concept_cells import (
    BLANK,
    MISSING,
    CellFault,
    are_flags,
    flag,
    is_blank,
    label_name,
    listed_concepts,
)

_ABSENT, _PRESENT, _UNCERTAIN, _BLANK, _ODD = 0, 1, -1, 2, 3
_NO_FINDING = ("no finding", "no findings", "no_finding")
_NO_NAME = r"^\s*(?:\?+|#N/A|#[A-Z/0]+[!?])\s*$"
DOUBTED = " (uncertain)"


class Read(NamedTuple):
    concepts: Lists[str]
    is_labelled: np.ndarray
    notes: list[str]
    odd: Sequence[tuple[int, str, str]] = ()
    """The row, column and content of each cell that is no 1, 0, -1 or blank. Its label is unknown."""


def flagged_concepts(cells: Mapping[str, pa.Array], columns: Columns, file: str) -> Read:
    """A row in which no cell says anything is unlabelled."""
    names = list(map(label_name, cells))
    values = np.stack([_values(header, column) for header, column in cells.items()], axis=1)
    present, uncertain, blank = values == _PRESENT, values == _UNCERTAIN, values == _BLANK
    treated = columns.uncertain or ("negative" if columns.all_known else "unknown")
    unknown_blanks = blank & _blanks_are_unknown(values, columns)
    unknown = unknown_blanks | (uncertain & (treated == "unknown")) | (values == _ODD)
    is_labelled = ~unknown.all(axis=1)
    notes = []
    if (count := uncertain.sum()) and treated == "unknown":
        notes.append(
            f"{count:,} labels in {file} are uncertain (-1), and are left out of training and of the scores. "
            "`columns.uncertain` can make them negative, positive or separate."
        )
    if count := unknown_blanks[is_labelled].sum():
        notes.append(
            f"{count:,} labels in {file} are blank, and are left out of training and of the scores. "
            "If a blank means absent, set `columns.blank` to negative."
        )
    if (count := (blank & ~unknown).sum()) and not columns.blank:
        notes.append(
            f"{count:,} labels in {file} are blank, and count as absent. "
            "If a blank means that nobody looked, set `columns.blank` to unknown."
        )
    if treated == "positive":
        present |= uncertain
    if treated == "separate":
        names = [each for name in names for each in (name, name + DOUBTED)]
        present = np.stack([present, uncertain], axis=2).reshape(len(values), len(names))
        unknown = unknown.repeat(2, axis=1)
    vocabulary = Names(names)
    unknown_lists = Lists(*_marked(unknown), vocabulary) if unknown.any() else None
    lists = Lists(*_marked(present), vocabulary, unknown_lists)
    headers = list(cells)
    odd = [
        (row, headers[at], cells[headers[at]][row].as_py())
        for row, at in np.argwhere(values == _ODD).tolist()
    ]
    return Read(lists, is_labelled, notes + _of_unlabelled(is_labelled, file), odd)


def concepts_in_lists(header: str, cells: pa.Array, columns: Columns, file: str) -> Read:
    """An empty list says that nothing was found, unless the table has a label for that.

    A blank is no empty list where the other cells are in brackets. Nor is a record's null, nor N/A in a table
    that leaves other cells empty, nor a question mark or a spreadsheet's error.
    """
    only_cuis = header.lower() in CUI_HEADERS
    is_odd = matching(cells, _NO_NAME) & (not only_cuis and not columns.all_known)
    odd = [(row, header, cells[row].as_py()) for row in np.flatnonzero(is_odd).tolist()]
    cells = pc.replace_substring_regex(cells, _NO_NAME, MISSING) if odd else cells
    concepts = listed_concepts(cells, only_cuis)
    assert isinstance(concepts.items, Names)
    has_word = any(name.lower() in _NO_FINDING for name in concepts.items) and not columns.all_known
    are_unknown = columns.blank == "unknown" if columns.blank else has_word
    is_labelled = ((np.diff(concepts.offsets) > 0) | (not are_unknown)) & ~is_odd
    if not columns.blank and not columns.all_known:
        is_listed = matching(cells, r"^\s*\[.*\]\s*$")
        is_in_brackets = is_listed.any() and not np.diff(concepts.offsets)[~is_listed].any()
        missing = "|".join(filter(None, BLANK)) if matching(cells, "^$").any() else MISSING
        is_labelled &= is_listed if is_in_brackets else ~matching(cells, f"(?i)^(?:{missing})$")
    return Read(concepts, is_labelled, _of_unlabelled(is_labelled, file), odd)


def _values(header: str, cells: pa.Array) -> np.ndarray:
    distinct, codes = encoded(cells)
    meanings = [_BLANK if is_blank(cell) else flag(cell) for cell in distinct]
    if None in meanings and not are_flags(cells):
        wrong = meanings.index(None)
        message = f"the column '{header}' holds '{distinct[wrong][:40]}', and must hold 1, 0, -1 or nothing"
        raise CellFault(int(np.argmax(codes == wrong)), message)
    return np.asarray(np.array([_ODD if each is None else each for each in meanings], np.int8)[codes])


def _blanks_are_unknown(values: np.ndarray, columns: Columns) -> np.ndarray:
    """Where a blank would say nothing. It broadcasts to the table's shape.

    A blank is how some tables say "absent": those that only tick what is present, and CheXpert's, in which
    most findings go unmentioned. So it is unknown only where the table usually writes a 0 for that.
    """
    if columns.blank or columns.all_known:
        return np.array(columns.blank == "unknown")
    absent, blank = values == _ABSENT, values == _BLANK
    is_empty = blank.all(axis=1)
    writes_zeros = absent.any(axis=0) & (absent.sum() > blank[~is_empty].sum())
    return np.asarray(writes_zeros | (is_empty[:, None] & absent.any()))


def _marked(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.append(0, np.cumsum(cells.sum(axis=1))), cells.nonzero()[1].astype(np.int32)


def _of_unlabelled(is_labelled: np.ndarray, file: str) -> list[str]:
    count = len(is_labelled) - int(is_labelled.sum())
    note = f"{count:,} rows of {file} have no known label. They are predicted, but not learnt from or scored."
    return [note] * bool(count)
