"""The stored rows of a finished run, or of what it predicted for new images, as Arrow tables."""

import json
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from raycap.api.predict import outline_of, record_of
from raycap.errors import InputError, suggest
from raycap.files import Place
from raycap.job.run_folder import PREDICTED
from raycap.job.run_record import RUN
from raycap.job.workspace import store_of
from raycap.steps.core.contract import Node
from raycap.steps.core.scoring import PER_IMAGE
from raycap.store.folder import Folder
from raycap.store.results import Result
from raycap.store.shards import Rows, read_all

if TYPE_CHECKING:
    import pyarrow as pa

MAX_BYTES = 2**32
_SHARD = re.compile(r"[0-9]{6,}\.(safetensors|parquet)")


def read_rows(run: Place, step: str, split: str = "test", *, max_bytes: int = MAX_BYTES) -> "pa.Table":
    """One step's rows for one split. The step `NAME:score` has each image's metrics for the step NAME.

    `run` may also be a folder that `predict` wrote, whose images are the split `test`.
    """
    import pyarrow as pa
    from pyarrow import parquet

    is_prediction = (folder := Folder(run)).exists(PREDICTED) and not folder.exists(RUN)
    record = folder.read_record(PREDICTED) if is_prediction else record_of(folder)
    nodes = outline_of(record).nodes
    steps = {name: each["rows"] for name, each in record["steps"].items() if each["rows"] and name in nodes}
    if step not in steps:
        raise InputError(f"{folder.address} has no rows of a step '{step}'. {suggest(step, steps)}")
    if split not in steps[step]:
        raise InputError(f"'{step}' was applied to {' and '.join(steps[step])}, and not to '{split}'.")
    node = nodes[step]
    result = Result(f"{store_of(folder, record['job']).address}/{steps[step][split]}")
    if not result.is_stored:
        raise InputError(f"{result.address} is gone. Running the job again computes it.")
    if not result.has_rows:
        advice = f"Add `keep_rows: [{node.step_name}]` to the job, and run it again."
        if is_prediction:
            advice = f"Predict again with --set 'keep_rows=[{node.step_name}]'."
        raise InputError(
            f"The rows of '{step}' for '{split}' went straight to the steps that read them, and were not "
            f"stored. {advice}"
        )
    if node.step.yields == "metrics":
        return parquet.read_table(pa.BufferReader(result.read(PER_IMAGE)))
    # The record, unlike a listing, still names a shard that has gone missing.
    listed = (result.record() or {}).get("files") or {
        name: each.size for name, each in result.files().items()
    }
    sizes = [size for name, size in listed.items() if _SHARD.fullmatch(name)]
    if not sizes:
        raise InputError(f"'{step}' stores no rows.")
    if sum(sizes) > max_bytes:
        raise InputError(f"These rows take {sum(sizes):,} bytes of memory. To read them, raise max_bytes.")
    node.rows[split], node.shard_counts[split] = result, len(sizes)
    rows = read_all(node.shards(split))
    return pa.table({"ID": pa.array(rows.ids, pa.string()), **_columns(node, split, rows)})


def _columns(node: Node, split: str, rows: Rows) -> dict[str, Any]:
    import pyarrow as pa

    product = node.step.yields
    if product in ("concepts", "captions"):
        scores = [[getattr(each, "score", None) for each in row] for row in rows.values]
        columns: dict[str, Any] = {product: pa.array(rows.values, pa.list_(pa.string()))}
        if any(each is not None for row in scores for each in row):
            columns["scores"] = pa.array(scores, pa.list_(pa.float64()))
        return columns
    if node.has_text:
        return {product: pa.array([list(map(json.loads, row)) for row in rows.values])}
    if product == "scores":
        return dict(zip(node.vocabulary(split), np.ascontiguousarray(rows.values.T), strict=True))
    if rows.values.ndim == 2:
        return {product: pa.FixedSizeListArray.from_arrays(rows.values.ravel(), rows.values.shape[1])}
    return {product: pa.FixedShapeTensorArray.from_numpy_ndarray(rows.values)}
