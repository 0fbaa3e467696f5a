"""Gathers a table's cells, and tells what the columns that nothing names look like."""

from array import array
from collections import Counter
from collections.abc import Collection
from operator import itemgetter
from typing import Literal, NamedTuple

import pyarrow as pa

from raycap.corpus.columnar.arrays import TextBuilder, batches
from raycap.corpus.tables.columns import USUAL, Columns, Role
from raycap.corpus.tables.concept_cells import Tally, flag, is_blank
from raycap.corpus.tables.rows import Rows, Wanted

Look = Literal["concepts", "captions", "split"]

_NO_LABELS: tuple[str, ...] = ("sex", "gender", "male", "female", "frontal", "lateral")
_NO_LABELS += ("fold", "index", "train", "valid", "test")
_NO_LABELS += ("x", "y", "w", "h", "width", "height", "x_min", "y_min", "x_max", "y_max", "follow-up #")
_SPLITS = {"train", "training", "val", "valid", "validate", "validation", "test", "testing"}
_KEYS: tuple[Role, ...] = ("id", "study", "group", "split", "patient", "visit", "image")
_ENOUGH_CELLS = 100


class Gathered(NamedTuple):
    lines: "array[int]"
    raw: dict[int, pa.Array]
    """The cells of the columns in use."""
    flags: list[int]
    """The other columns that hold 1, 0 and -1, but for a few odd cells."""
    spoilt: list[tuple[str, int, str]]
    """Those with too many odd cells: the name, and the line and content of the first."""
    splits: list[int]
    """Those that name splits."""
    absent: list[int]
    """Those that say that no row has their label: with zeros, or with blanks in a table that only ticks."""


def gathered(rows: Rows, wanted: Wanted) -> Gathered:
    """Where no labels are guessed, the first rows tell what the other columns look like."""
    lines, builders = array("I"), {at: TextBuilder() for each in rows.at.values() for at in each}
    others = [at for at, name in enumerate(rows.names) if at not in builders and _may_be_label(name, wanted)]
    guesses, tallies = wanted.guesses_flags(rows.at), dict.fromkeys(others, Tally())
    builders |= {at: TextBuilder() for at in others if guesses}
    first_odd, splits = dict[int, tuple[str, int, str]](), list[int]()
    for batch in batches(rows.rows):
        fields = list(map(itemgetter(1), batch))
        for at in list(tallies) if guesses or not lines else ():
            counts = Counter(map(itemgetter(at), fields))
            tally = tallies[at] = tallies[at] + Tally.of(counts.items())
            if (
                not lines
                and tally.odd
                and {cell.strip().lower() for cell in counts if not is_blank(cell)} <= _SPLITS
            ):
                splits.append(at)
            if tally.odd and at not in first_odd:
                first_odd[at] = next(
                    (rows.names[at], line, row[at]) for line, row in batch if flag(row[at]) is None
                )
            if tally.odd > max(tally.flags, _ENOUGH_CELLS):
                del tallies[at]
                builders.pop(at, None)
        lines.fromlist(list(map(itemgetter(0), batch)))
        for at, builder in builders.items():
            builder.extend(map(itemgetter(at), fields))
    marked = {at: tally for at, tally in tallies.items() if tally.marks}
    spoilt = [first_odd[at] for at, each in marked.items() if not each.is_label and each.odd <= each.flags]
    flags = [at for at, tally in marked.items() if tally.is_label]
    raw = {at: builder.finish() for at, builder in builders.items() if at in flags or at not in others}
    only_ticks = all(tallies[at].flags == tallies[at].marks for at in flags)
    absent = [at for at, each in tallies.items() if not each.marks + each.odd and (each.flags or only_ticks)]
    return Gathered(lines, raw, flags, spoilt * guesses, splits, absent * guesses)


def unread_columns(
    rows: Rows, read: Collection[str], found: Gathered, columns: Columns
) -> dict[str, Look | None]:
    """With what each looks like. Those that say whose image it is are read wherever they are."""
    wide = columns.widened()
    names = [
        name for name in rows.header if name.strip() and name not in read and not wide.among([name], _KEYS)
    ]
    looks: dict[str, Look | None] = dict.fromkeys(name for name in names if not name.startswith("Unnamed: "))
    looks |= {rows.names[at]: "concepts" for at in found.flags if rows.names[at] in looks}
    looks |= {rows.names[at]: "split" for at in found.splits if rows.names[at] in looks}
    for role, places in USUAL.widened().located(names, ("concepts", "captions")).items():
        looks |= {names[at]: "concepts" if role == "concepts" else "captions" for at in places}
    return looks


def _may_be_label(name: str, wanted: Wanted) -> bool:
    has_role = wanted.columns.widened().among([name], ["id", "study", "group", "split"])
    return bool(name) and not has_role and name.lower().removeprefix("is_") not in _NO_LABELS
