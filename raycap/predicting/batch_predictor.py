"""`raycap.BatchPredictor`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import pyarrow as pa

from raycap.corpus.extra.tables import plain
from raycap.corpus.image_tables.batches import Batch, columns_of, image_columns, path_column, values_of
from raycap.corpus.tables.columns import ID_HEADERS, Columns, has
from raycap.corpus.tables.rows import cell_text
from raycap.engine.assigned import assigned
from raycap.engine.local import may_have_gpus
from raycap.errors import InputError
from raycap.files import Place
from raycap.predicting.given_images import Content, content_in
from raycap.predicting.given_text import with_text
from raycap.predicting.predictor import Predictor

# An object store answers each request slowly, and many at once.
_REQUESTS = 16
_AT_ONCE = 128


class BatchPredictor:
    """A finished run, or an export, as a class for Ray Data's `map_batches`.

    Each actor loads the run once, on the CPUs and the share of a GPU that Ray gave it. The column `images`
    holds bytes, pixels, paths or addresses. By default it is the one with a usual name, such as `image`,
    `bytes` or `path`. A cell with a list of images is one study. Other columns fill the prompt's
    placeholders of their names.
    """

    def __init__(
        self, run: Place, *, images: str | None = None, device: str = "auto", all_probabilities: bool = False
    ) -> None:
        if (own := assigned()) and not own.gpus and device == "auto":
            device = "cpu"
            if may_have_gpus():
                logging.getLogger("raycap").warning(
                    "Predicting on CPUs. Give map_batches num_gpus=1 for a GPU."
                )
        self._predictor = Predictor(
            run,
            device,
            max(1, int(own.cpus)) if own else None,
            all_probabilities,
            gpu_share=min(1, own.gpus or 1) if own else 1,
            decodes_on_gpu=True,
        )
        self._images, self._readers = images, ThreadPoolExecutor(_REQUESTS)

    def __call__(self, batch: Any) -> Any:
        """Returns the batch, in its own format, with the columns of predictions.parquet added.

        A column of the batch that has one of their names gets `given_` before its own. An unreadable image
        keeps its row, whose `error` says why. The new columns are Arrow's, so all batches have one schema.
        """
        columns = columns_of(batch)
        table = self._predictor.table_of(self._contents(columns))
        return _joined(batch, table.drop_columns(["ID"] * ("ID" in columns)))

    def _contents(self, columns: Batch) -> Iterator[Content]:
        """A few at a time, since a batch of paths may name more files than memory holds."""
        images, fields = self._image_column(list(columns)), self._predictor.placeholders
        others = [name for name in columns if name != images]
        paths, ids = path_column(others), next((name for name in others if name.lower() in ID_HEADERS), None)
        texts = [name for name in others if plain(name) in map(plain, fields)]
        names = list(dict.fromkeys(filter(None, (images, paths, ids, *texts))))

        def content(cells: Sequence[Any]) -> Content:
            row: dict[str | None, Any] = dict(zip(names, cells, strict=True))
            found = content_in(row[images], cell_text(row.get(paths)))
            found = found._replace(id=cell_text(row.get(ids)) or found.id)
            return with_text(found, {name: cell_text(row[name]) for name in texts}, fields)

        rows = zip(*(values_of(columns[name]) for name in names), strict=True)
        while part := list(islice(rows, _AT_ONCE)):
            yield from self._readers.map(content, part)

    def _image_column(self, header: list[str]) -> str:
        if self._images in header:
            return str(self._images)
        if self._images is None and (found := image_columns(header, Columns())):
            return header[found[0]]
        wanted = f"'{self._images}'" if self._images else "such as 'image', 'bytes' or 'path'"
        raise InputError(
            f"The batch has no column {wanted}. {has(header)} Name the one with the images in "
            "BatchPredictor's argument `images`."
        )


def _joined(batch: Any, table: pa.Table) -> Any:
    added = {name: table[name].combine_chunks() for name in table.column_names}
    is_arrow = isinstance(batch, pa.Table | pa.RecordBatch)
    names = {name: name for name in (batch.schema.names if is_arrow else batch)}
    for name in added.keys() & names.keys():
        while names[name] in (*added, *names):
            names[name] = f"given_{names[name]}"
    if is_arrow:
        return pa.table([*batch.columns, *added.values()], [*names.values(), *added])
    if isinstance(batch, Mapping):
        return {names[name]: batch[name] for name in names} | added
    from pandas.arrays import ArrowExtensionArray

    return batch.rename(columns=names).assign(**{name: ArrowExtensionArray(added[name]) for name in added})
