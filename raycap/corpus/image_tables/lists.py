"""A table in any format whose rows give each image's path or address."""

import posixpath
from array import array
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, islice

import pyarrow as pa

from raycap.corpus.columnar.arrays import TextBuilder, batches
from raycap.corpus.image_tables.addresses import name_in, whole
from raycap.corpus.image_tables.batches import (
    columns_of,
    image_columns,
    image_in,
    no_image_column,
    other_columns,
    stacked,
    values_of,
)
from raycap.corpus.image_tables.image_table import ImageTable, is_whole
from raycap.corpus.image_tables.parsed import cells_of
from raycap.corpus.layouts.parquet_images import is_damage
from raycap.corpus.tables.columns import Columns, Located
from raycap.corpus.tables.label_files import label_file_rows, reader_of
from raycap.corpus.tables.labels import TASKS
from raycap.corpus.tables.parquet import bytes_column, is_parquet
from raycap.corpus.tables.rows import (
    MAX_LINES,
    Lines,
    NoHeader,
    Source,
    Wanted,
    open_binary,
    open_text,
    text_rows,
)
from raycap.errors import InputError
from raycap.files import info_of, locate, reading

_PEEK = 20


class _WithPaths(Wanted):
    """Any table that has a column for the images, whether or not it has labels."""

    def match(self, place: Source, line: int, names: Sequence[str]) -> Located | None:
        if not (candidates := _candidates(names, self.columns)):
            return None
        if [name.lower() for name in names].count(name := names[candidates[0]].lower()) > 1:
            raise InputError(f"{place}, line {line}: two columns are named '{name}'.")
        return {**self.located(names), "image": candidates}

    def refusal(self, place: Source, header: Sequence[str], where: str = "") -> NoHeader:
        return NoHeader(str(no_image_column(header, self.columns, str(place))))


def read_list(path: str, source: Source, columns: Columns, is_named: bool) -> ImageTable | None:
    """None for a table that lists no paths. One that the user has not named counts only with whole paths."""
    if is_parquet(source):
        table = _of_parquet(path, source, columns, is_named)
    elif path.lower().endswith(".txt"):
        table = _of_lines(path, source) if is_named else None
    else:
        table = _of_rows(path, source, columns, is_named)
    if table:
        table.has_studies = bool(reader_of(source)) and "study" in table.columns.column_names
        folder = _base(table.names, posixpath.dirname(str(source)))
        table.images = [whole(name, folder) for name in table.names]
        table.names = [name_in(str(each)) for each in table.images]
    return table


def has_column_of_paths(place: str, columns: Columns) -> bool:
    """Whether a text table names a column as a list of images does, which a submission never does."""
    with suppress(InputError), text_rows(place, _WithPaths(columns.widened(), "id", TASKS)) as table:
        return bool(image_columns(table.header, columns))
    return False


def holds_images(source: Source, columns: Columns) -> bool:
    """Whether it is Parquet with the images' bytes."""
    import pyarrow.parquet as pq

    with suppress(pa.ArrowException), reading(str(source)), open_binary(source) as file:
        return bytes_column(pq.ParquetFile(file, pre_buffer=False), columns) is not None
    return False


def _candidates(header: Sequence[str], columns: Columns) -> list[int]:
    """The column of IDs comes last, since it may hold the paths too."""
    ids = [] if columns.image else columns.among(header, ["id"]).values()
    return list(dict.fromkeys([*image_columns(header, columns), *ids]))


def _chosen(heads: dict[int, list[str]], is_named: bool) -> int | None:
    """Of the candidates' first cells: the first with whole paths, or else the first."""
    with_whole = (at for at, cells in heads.items() if any(is_whole(cell.strip()) for cell in cells))
    return next(with_whole, next(iter(heads), None) if is_named else None)


def _base(paths: Sequence[str], folder: str) -> str:
    """Relative paths start at the table's folder, or at `images` in it, as LLaVA's often do."""
    for base in (folder, f"{folder}/images"):
        for path in islice((path for path in paths if path and not is_whole(path)), _PEEK):
            if info_of(*locate(whole(path, base))):
                return base
    return folder


def _of_lines(path: str, source: Source) -> ImageTable:
    with reading(str(source)), open_text(source) as file:
        lines, found = Lines(source, file), {}
        for number, line in enumerate(lines, 1):
            lines.in_row = 0
            if line.strip():
                found[number] = line.strip()
    return ImageTable(path, str(source), pa.table({}), [], list(found.values()), lines=array("I", found))


def _of_rows(path: str, source: Source, columns: Columns, is_named: bool) -> ImageTable | None:
    wanted = _WithPaths(columns.widened(), "id", TASKS)
    with (label_file_rows if reader_of(source) else text_rows)(source, wanted) as table:
        if "image" not in table.at:
            raise wanted.refusal(source, table.header)
        head = list(islice(table.rows, _PEEK))
        if (
            chosen := _chosen({at: [row[at] for _, row in head] for at in table.at["image"]}, is_named)
        ) is None:
            return None
        lines, builders = array("I"), {at: TextBuilder() for at, name in enumerate(table.names) if name}
        for batch in batches(chain(head, table.rows)):
            lines.extend(line for line, _ in batch)
            for at, builder in builders.items():
                builder.extend([row[at] for _, row in batch])
    names = [name.strip() for name in cells_of(builders.pop(chosen).finish())]
    others = pa.Table.from_arrays(
        [each.finish() for each in builders.values()], [table.names[at] for at in builders]
    )
    return ImageTable(path, str(source), others, [], names, table.names[chosen], lines, [*table.notes])


def _of_parquet(path: str, source: Source, columns: Columns, is_named: bool) -> ImageTable | None:
    import pyarrow.parquet as pq

    table, parts = ImageTable(path, str(source), pa.table({}), [], []), []
    with reading(str(source)), open_binary(source) as file:
        try:
            opened = pq.ParquetFile(file, pre_buffer=False)
            if opened.metadata.num_rows > MAX_LINES:
                raise InputError(f"{source} is past a table's limit of {MAX_LINES:,} rows.")
            header = opened.schema_arrow.names
            if (first := next(opened.iter_batches(_PEEK), None)) is None:
                return None
            # A file with no column of paths is left to the reader of Parquet with images, which says more.
            candidates = _candidates(header, columns)
            heads = {at: [image_in(cell)[1] for cell in values_of(first.column(at))] for at in candidates}
            has_paths = is_named and bool(image_columns(header, columns))
            if (
                chosen := _chosen({at: cells for at, cells in heads.items() if any(cells)}, has_paths)
            ) is None:
                return None
            table.held_in = header[chosen]
            for batch in map(columns_of, opened.iter_batches(use_threads=False)):
                table.names += [image_in(cell)[1] for cell in batch[table.held_in].to_pylist()]
                parts.append(other_columns(batch, table.held_in, columns))
        except Exception as error:
            if is_damage(error):
                raise InputError(f"{source} is not a whole Parquet file: {error}") from error
            raise
    table.columns = stacked(parts, str(source))
    return table
