"""An image's concepts from the cells of a table: CUIs, lists of names, or a column for each label."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from itertools import chain
from operator import add
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raycap.corpus.columnar.arrays import encoded, in_numpy, matching, numbers, taken, texts
from raycap.corpus.columnar.column import Lists, Names

CUI = re.compile(r"C[0-9]+")
MAX_NAME = 200
BLANK = ("", "nan", "na", "n/a", "null")
_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0} | dict.fromkeys(BLANK, 0)
_NUMBERS: dict[float, int] = {1: 1, 0: 0, -1: -1}
_AS_PYTHON = str.maketrans(",\N{MINUS SIGN}", ".-")
_LISTED_CUI = re.compile(r"""[^;,|\s\[\]'"]+""")
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
_TUPLE_OR_SET = re.compile(r"""[({]['"].*['"],?[)}]""")
_CLEAN_CUIS = r"^(C[0-9]+(;C[0-9]+)*)?$"
_OTHER_NUMBER = re.compile(r"\s*-?(?:[2-9]|[01][-.,/:]?[0-9])")
MISSING = "null"
"""In place of a list of labels that a record lacks, which is not an empty list."""
_ROWS_AT_ONCE = 2**15


class CellFault(ValueError):
    def __init__(self, row: int, message: str) -> None:
        super().__init__(message)
        self.row = row


def label_name(text: str) -> str:
    """With single spaces and no separator of a list. A CUI is in upper case."""
    name = " ".join(normalize("NFC", text).replace(";", ",").replace("|", ",").split())
    return name.upper() if CUI.fullmatch(name.upper()) else name


def is_label(name: str) -> bool:
    """Whether a submission would give the name back as it is."""
    return 0 < len(name) <= MAX_NAME and name.isprintable() and name == label_name(name)


def has_names(lists: Iterable[Iterable[str]]) -> bool:
    """Whether any of these labels is no CUI."""
    return not all(map(CUI.fullmatch, set(chain.from_iterable(lists))))


def flag(cell: str) -> int | None:
    """1, 0 or -1, and None for a cell that holds something else."""
    text = cell.strip().lower()
    try:
        return _WORDS[text] if text in _WORDS else _NUMBERS.get(float(text.translate(_AS_PYTHON)))
    except ValueError:
        return None


def is_blank(cell: str) -> bool:
    return cell.strip().lower() in BLANK


@dataclass(frozen=True)
class Tally:
    """What the cells of a column hold, apart from the blank ones."""

    flags: int = 0
    marks: int = 0
    """Of the flags, those that are not 0."""
    odd: int = 0
    numbers: int = 0
    """Of the odd cells, those that begin with another number than 0 or 1."""

    @staticmethod
    def of(counts: Iterable[tuple[str, int]]) -> "Tally":
        flags = marks = odd = numbers = 0
        for cell, count in counts:
            if (value := flag(cell)) is None:
                odd, numbers = odd + count, numbers + count * bool(_OTHER_NUMBER.match(cell))
            elif not is_blank(cell):
                flags, marks = flags + count, marks + count * bool(value)
        return Tally(flags, marks, odd, numbers)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*map(add, astuple(self), astuple(other)))

    @property
    def is_label(self) -> bool:
        """Whether its odd cells are few enough to be slips. Other numbers more likely make it a grade."""
        most_numbers = max(self.flags >= 10, self.flags // 100)
        return self.odd <= max(self.flags > 0, self.flags // 4) and self.numbers <= most_numbers


def are_flags(cells: pa.Array) -> bool:
    """Whether they are one label's 1, 0 and -1, but for a few slips."""
    distinct, codes = encoded(cells)
    return Tally.of(zip(distinct, np.bincount(codes).tolist(), strict=True)).is_label


def listed_concepts(cells: pa.Array, only_cuis: bool) -> Lists[str]:
    """Each cell's distinct concepts, in its order. Names that differ in letter case alone are one."""
    odd = ~matching(cells, _CLEAN_CUIS)
    if odd.any():
        rows = np.flatnonzero(odd)
        distinct, codes = encoded(taken(cells, rows))
        first_rows = rows[np.unique(codes, return_index=True)[1]].tolist()
        cleaned = _cleaned(dict(zip(distinct, first_rows, strict=True)), only_cuis, cells)
        cells = pc.replace_with_mask(cells, numbers(odd), taken(texts(cleaned), codes))
    vocabulary: dict[str, int] = {"": -1}
    counts, found = [np.zeros(1, np.int64)], [np.zeros(0, np.int32)]
    for start in range(0, len(cells), _ROWS_AT_ONCE):
        lists = pc.split_pattern(cells.slice(start, _ROWS_AT_ONCE), ";")
        names, codes = encoded(lists.flatten())
        owners = in_numpy(lists.value_parent_indices())
        codes = np.array([vocabulary.setdefault(name, len(vocabulary) - 1) for name in names], np.int32)[
            codes
        ]
        kept = np.sort(np.unique(owners * len(vocabulary) + codes, return_index=True)[1])
        kept = kept[codes[kept] >= 0]
        counts.append(np.bincount(owners[kept], minlength=len(lists)))
        found.append(codes[kept])
    return Lists(np.cumsum(np.concatenate(counts)), np.concatenate(found), Names(list(vocabulary)[1:]))


def spell_alike(vocabularies: Sequence[list[str]]) -> None:
    """Changes each name, in place, to the spelling that it has first."""
    spellings: dict[str, str] = {}
    for names in vocabularies:
        names[:] = [spellings.setdefault(name.casefold(), name) for name in names]


def spelled_as(labels: Iterable[str], names: Iterable[str]) -> list[str]:
    """Each name as the label that it matches in all but letter case, spaces and underscores."""

    def plain(name: str) -> str:
        return label_name(name.replace("_", " ")).casefold()

    exact = set(labels)
    spellings = {plain(label): label for label in sorted(exact)}
    return [name if name in exact else spellings.get(plain(name)) or label_name(name) for name in names]


def _cleaned(first_rows: Mapping[str, int], only_cuis: bool, cells: pa.Array) -> list[str]:
    """Each of these cells with ; between its concepts."""
    # "Fracture, rib" is one name where other cells show that something else separates them.
    separator = re.compile("[;|\n]" if matching(cells, r"[;|]").any() else "[,\n]")
    lists = []
    for cell, row in first_rows.items():
        names = [] if cell == MISSING else _LISTED_CUI.findall(cell.upper())
        if wrong := next((name for name in names if not CUI.fullmatch(name)), None):
            if only_cuis:
                advice = "Labels with names go in a column that is called Labels"
                raise CellFault(row, f"'{wrong[:40]}' is not a CUI, which is C and then digits. {advice}")
            names = _names_in(cell.strip(), separator)
        if wrong := next((name for name in names if not is_label(name)), None):
            fault = f"over {MAX_NAME} characters" if wrong.isprintable() else "an invisible character"
            raise CellFault(row, f"the label {wrong[:40]!r} has {fault}")
        if len(set(names)) < len(names) and all(flag(name) is not None for name in names):
            raise CellFault(row, f"'{cell[:40]}' does not name its labels. Give each label a column")
        lists.append(names)
    counts = Counter(name for names in lists for name in names if not CUI.fullmatch(name))
    # Among CUIs, a name is a slip.
    if counts and 2 * matching(cells, r"(?i)\bC[0-9]{7}\b").sum() > len(cells):
        return _cleaned(first_rows, True, cells)
    usual = {
        name.casefold(): name for name in sorted(counts, key=lambda name: (counts[name], name.swapcase()))
    }
    return [";".join(usual.get(name.casefold(), name) for name in names) for names in lists]


def _names_in(cell: str, separator: re.Pattern[str]) -> list[str]:
    if cell[:1] + cell[-1:] == "[]" or _TUPLE_OR_SET.fullmatch(cell):
        names = [single or double for single, double in _QUOTED.findall(cell)] or cell[1:-1].split(",")
    else:
        names = separator.split(cell)
    return [name for name in map(label_name, names) if name.lower() not in BLANK]
