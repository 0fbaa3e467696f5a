"""One shard on its way through a worker, and what the driver hears of it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raycap.corpus.columnar.arrays import taken, texts
from raycap.corpus.columnar.file_table import FileRows, FileTable, ImageFile
from raycap.corpus.columnar.texts import Texts
from raycap.corpus.corpus import Split
from raycap.corpus.images.views import Unit
from raycap.stopwatch import Lap
from raycap.store.shards import Rows

FILES = ""
"""In place of a step's name, for the rows that a stage with `reads_files` gets."""
PATIENTS = " "
"""Likewise for `reads_patients`."""
TEXT = "  "
"""And for `reads_text`."""


class Files(NamedTuple):
    """A shard's image files. They stay in Arrow until a reader needs them, which spares the GPU's process."""

    ids: pa.Array = texts(())
    rows: FileRows = FileRows.of(())
    studies: dict[str, Sequence[ImageFile]] | None = None

    @staticmethod
    def of(split: Split, rows: np.ndarray) -> "Files":
        ids, table = taken(split.file_table.ids.array, rows), split.file_table
        if split.views is not None:
            return Files(ids, studies={key: split.views.get(key, ()) for key in ids.to_pylist()})
        return Files(ids, FileRows(table.prefix, table.cells.whole(rows)))

    def by_id(self) -> dict[str, Sequence[ImageFile]]:
        if self.studies is not None:
            return self.studies
        files = FileTable(ids := Texts(self.ids), self.rows).aligned()
        return {key: [file] if file else [] for key, file in zip(ids, files, strict=True)}


class Work(NamedTuple):
    """What is to be done for one shard. Steps go by name."""

    split: str
    number: int
    images: int
    computed: tuple[str, ...]
    """The steps whose rows are made, feeds included."""
    unnoted: tuple[str, ...] = ()
    """The feeds that note their rejects even if they have none, which shows that the shard was read."""
    files: Files = Files()
    unit: Unit = "image"
    patients: Rows | None = None
    text: Rows | None = None


@dataclass(eq=False)
class Lot:
    work: Work
    rows: dict[str, Rows] = field(default_factory=dict)
    rejects: dict[str, dict[str, str]] = field(default_factory=dict)
    """By feed and ID, why an image could not be read."""
    failed: dict[str, dict[str, str]] = field(default_factory=dict)
    """By stage and ID, why a row is only a stand-in."""
    skipped: Counter[str] = field(default_factory=Counter)
    digests: dict[str, str] = field(default_factory=dict)
    """Of each ID's files, if the driver has not read them."""
    seconds: dict[str, float] = field(default_factory=dict)
    """By step."""
    phases: dict[str, float] = field(default_factory=dict)

    def spent(self, phase: str, seconds: float, step: str | None = None) -> None:
        self.phases[phase] = self.phases.get(phase, 0) + seconds
        if step is not None:
            self.seconds[step] = self.seconds.get(step, 0) + seconds


@dataclass
class Done:
    images: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    """By step."""
    laps: list[Lap] = field(default_factory=list)
    """One for each shard, if the pipeline is timed."""
    rows: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many were stored, by step and split."""

    def add(self, other: "Done") -> None:
        self.images += other.images
        self.laps += other.laps
        self.rows.update(other.rows)
        for step, seconds in other.seconds.items():
            self.seconds[step] = self.seconds.get(step, 0) + seconds
