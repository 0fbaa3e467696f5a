"""Gathers every identifier that a split's images have: in tables, in their paths and in their headers."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raycap.corpus.columnar.arrays import BATCH, TextBuilder, batches, matching, texts
from raycap.corpus.columnar.column import Column
from raycap.corpus.columnar.file_table import ImageFile, escaped
from raycap.corpus.columnar.texts import Texts
from raycap.corpus.corpus import Split, head_of, in_stored_order
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.signatures import HEAD, is_dicom
from raycap.corpus.layouts.assembly import Assembly
from raycap.corpus.layouts.file_roles import SPLITS, splits_named_in
from raycap.corpus.layouts.image_ids import Images, rows_of
from raycap.corpus.layouts.labels.loose_tables import candidates
from raycap.corpus.layouts.listing import ending_in
from raycap.corpus.layouts.parquet_images import Cell, forget_groups
from raycap.corpus.patients.headers import OTHER_ENDINGS, Header, headers_of
from raycap.corpus.patients.identifiers import IN_PATH, Kind, digests_of, named_in
from raycap.corpus.tables.columns import Role
from raycap.corpus.tables.labels import Table, image_id, image_ids, read_table
from raycap.corpus.tables.rows import NoHeader
from raycap.errors import InputError
from raycap.storage_retries import patiently

Source = tuple[Kind, Column[str]]
"""Its column has the split's IDs, and each identifier as it was found."""

_ROLES: tuple[Role, ...] = ("patient", "visit")


@dataclass
class Finder:
    assembly: Assembly
    opens_cells: bool
    """Whether to look for DICOM files in Parquet, whose headers cannot be read without their pixels."""
    looks_above: bool = False
    """Whether the folder that was given, or one above it, may be a patient's."""

    def sources(self, name: str, split: Split) -> list[Source]:
        paths = self.paths(split)
        found = list(self._in_tables(name, split, paths))
        if split.groups:
            found.append(("group", Column.of(split.groups).moved_to(split.file_table.ids)))
        if not self.assembly.columns.group:
            found += self._in_paths(split, paths)
        return [*found, *self._in_headers(split, paths, is_known=any(kind == "column" for kind, _ in found))]

    @cached_property
    def _tables(self) -> list[Table]:
        """All that name patients or studies, whether or not they hold labels."""
        return list(filter(None, map(self._table, candidates(self.assembly, self.assembly.met).values())))

    def _table(self, file: ImageFile) -> Table | None:
        assembly, tree = self.assembly, self.assembly.tree
        header = assembly.headers.get(tree.shown(file))
        columns = assembly.columns.widened() if header is None else assembly.columns
        extras: tuple[Role, ...] = ("study",) if columns.is_wide else ()
        if header is not None and not columns.among(header, [*_ROLES, *extras]):
            return None
        try:
            source = tree.source(file)
            return patiently(f"read {source}", lambda: read_table(source, _ROLES, columns, extras))
        except InputError as error:
            if header is not None and not isinstance(error, NoHeader):
                raise
            return None

    def _in_tables(self, name: str, split: Split, paths: pa.Array) -> Iterator[Source]:
        tables, ids = (
            [table for table in self._tables if self._is_of(table, name, split)],
            split.file_table.ids,
        )
        of_studies = [
            each.values["patient"] for each in tables if each.is_by_study and "patient" in each.values
        ]
        if split.views is not None:
            yield from (("column", column.moved_to(ids)) for column in of_studies)
        for table in (table for table in tables if not table.is_by_study):
            patients, studies = (
                table.values.get("patient"),
                table.values.get("study", table.values.get("visit")),
            )
            if split.views is not None and patients and studies:
                by_study = dict(zip(map(image_id, studies.values()), patients.values(), strict=True))
                yield "column", Column.of(by_study).moved_to(ids)
            elif patients:
                yield "column", self.moved(patients, split, paths)
            if split.views is None and studies:
                yield "study", (studies := self.moved(studies, split, paths))
                for column in of_studies:
                    by_image = {key: column.get(image_id(study), "") for key, study in studies.items()}
                    yield "column", Column.of(by_image).moved_to(ids)

    def _is_of(self, table: Table, name: str, split: Split) -> bool:
        """An ID names an image only within its split, so another split's table says nothing of it."""
        if name not in SPLITS or any(origin.file == table.origin.file for origin in split.origins):
            return True
        inner = table.origin.file.removeprefix(self.assembly.tree.address)
        return name in (splits_named_in(inner) or [name])

    def moved(self, column: Column[str], split: Split, paths: pa.Array) -> Column[str]:
        """A table may name an image by its path where the split has its stem."""
        ids = split.file_table.ids
        if not (moved := column.moved_to(ids)):
            with suppress(InputError):
                images = Images(split.file_table, image_ids(paths))
                return column.moved_to(ids, rows_of(self.assembly.tree, images, column.ids.array, []))
        return moved

    def paths(self, split: Split) -> pa.Array:
        """Each ID's file, from the corpus's top. An image that is no file of its own has its ID."""
        files, root = split.file_table, self.assembly.tree.root
        columns, ids = files.cells.whole(np.arange(len(files.ids))), files.ids.array
        if "name" in columns:
            return texts(
                key if file is None or isinstance(file.inside, Cell) else escaped(self._shown(file))
                for key, file in zip(files.ids, files.aligned(), strict=True)
            )
        whole = pc.utf8_replace_slice(columns["path"], 0, 0, escaped(files.prefix))
        return pc.coalesce(pc.utf8_replace_slice(whole, 0, len(escaped(root.rstrip("/"))) + 1, ""), ids)

    def _shown(self, file: ImageFile) -> str:
        tree = self.assembly.tree
        return tree.shown(file).removeprefix(tree.shown(ImageFile(tree.root, 0, ""))).lstrip("/")

    def _in_paths(self, split: Split, paths: pa.Array) -> Iterator[Source]:
        if self.looks_above:
            paths = pc.utf8_replace_slice(paths, 0, 0, escaped(f"{self.assembly.tree.root}/"))
        if matching(paths, IN_PATH).any():
            yield "folder", Column(split.file_table.ids, Texts(map(named_in, Texts(paths))))

    def _in_headers(self, split: Split, paths: pa.Array, is_known: bool) -> Iterator[Source]:
        tree, first = self.assembly.tree, next(iter(split.files.values()), None)
        if first is None:
            return
        if isinstance(first.inside, Cell):
            if is_known or not self.opens_cells or not self._holds_dicom(first):
                return
            ids = Texts(in_stored_order(split.files, split.ids))
            rows: Iterator[Sequence[ImageFile]] = map(split.images_of, ids)
        elif split.views is None and not tree.originals and matching(paths, ending_in(OTHER_ENDINGS)).all():
            return
        else:
            ids = split.file_table.ids
            alone = ([file] if file else [] for file in split.file_table.aligned())
            rows = alone if split.views is None else map(split.images_of, ids)
        builders = {kind: TextBuilder() for kind, _ in Header().identifiers()}
        headers = headers_of(tree.fs, ([tree.originals.get(file, file) for file in files] for files in rows))
        for number, batch in enumerate(batches(headers)):
            tree.status.doing = f"Finding the patients in DICOM headers: {number * BATCH:,} of {len(ids):,}"
            named = [dict(header.identifiers()) for header in batch]
            for kind, builder in builders.items():
                builder.extend(each[kind] for each in named)
        forget_groups()
        for kind, builder in builders.items():
            yield kind, Column(ids, Texts(builder.finish())).moved_to(split.file_table.ids)

    def _holds_dicom(self, cell: ImageFile) -> bool:
        with suppress(Unreadable):
            return is_dicom(head_of(self.assembly.tree.fs, cell, HEAD))
        return False


def own_patients(split: Split, sources: Sequence[Source]) -> Column[str] | None:
    """For new images, which are compared with a corpus and not with one another."""
    kinds, rows = (
        [kind for kind, _ in sources],
        zip(*(column.aligned() for _, column in sources), strict=True),
    )
    digests = Texts(
        digests_of((kind, each or "") for kind, each in zip(kinds, row, strict=True)) for row in rows
    )
    return Column(split.file_table.ids, digests) if any(digests) else None
