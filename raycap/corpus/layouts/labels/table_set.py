"""What the tables of one split, or of an undivided corpus, say together."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from raycap.corpus.columnar.arrays import texts
from raycap.corpus.columnar.column import Column
from raycap.corpus.tables.labels import TASKS, Origin, Table


@dataclass
class Labels:
    values: dict[str, Column[Any]] = field(default_factory=dict)
    """Of each ID: by role, and under `manual`."""
    of_studies: dict[str, Column[Any]] = field(default_factory=dict)
    """The same, from tables whose rows are studies."""
    origins: list[Origin] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(self.values.get(task) or self.of_studies.get(task) for task in TASKS)

    def has(self, role: str) -> bool:
        return role in self.values or role in self.of_studies

    def add(self, table: Table) -> None:
        self.origins.append(table.origin)
        for role, column in table.values.items():
            (self.of_studies if table.is_by_study else self.values).setdefault(role, column)

    def add_manual(self, table: Table) -> None:
        """Each split may have a table of its own."""
        values, own = self.of_studies if table.is_by_study else self.values, table.values["concepts"]
        values["manual"] = Column.of(values["manual"] | own) if "manual" in values else own
        table.origin.roles = ["id"]
        self.origins.append(table.origin)

    @property
    def ids(self) -> pa.Array:
        """Those that have a row for either task."""
        first, *more = [self.values[task].ids.array for task in TASKS if task in self.values] or [texts(())]
        return first if all(map(first.equals, more)) else pa.chunked_array([first, *more]).unique()


def stacked(tables: Iterable[Table]) -> Labels:
    """Tables that each hold some of the rows. A row whose ID another has already is noted as a repeat."""
    labels, holder = Labels(), dict[tuple[str, str], str]()
    found: dict[tuple[bool, str], dict[str, Any]] = {}
    for table in tables:
        labels.origins.append(origin := table.origin)
        kind = " ".join(task for task in TASKS if task in table.values)
        repeated = set()
        for key, line in zip(origin.ids, origin.lines, strict=True):
            if holder.setdefault((kind, key), origin.file) != origin.file:
                origin.repeats.append((key, line, f"a row of {holder[kind, key]}"))
                repeated.add(key)
        for role, column in table.values.items():
            rows = (pair for pair in column.items() if pair[0] not in repeated)
            found.setdefault((table.is_by_study, role), {}).update(rows)
    for (is_by_study, name), values in found.items():
        (labels.of_studies if is_by_study else labels.values)[name] = Column.of(values)
    return labels
