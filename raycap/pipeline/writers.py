"""The last part of a worker: it stores a shard's rows, with their checksums and notes."""

import time
from collections.abc import Mapping

from raycap.pipeline.batching import Batcher
from raycap.pipeline.failures import note_failures
from raycap.pipeline.lots import Lot
from raycap.pipeline.stages import Pipeline
from raycap.steps.core.contract import Node
from raycap.storage_retries import StorageError
from raycap.store.image_digests import leave_note
from raycap.store.results import Result


def store(lot: Lot, pipeline: Pipeline, loaded: Mapping[Node, Batcher]) -> None:
    """A shard's rows go after its notes, because their presence marks the work as done."""
    work = lot.work
    if lot.digests:
        leave_note(pipeline.undigested[work.split], lot.digests)
    for node in (*pipeline.feeds, *loaded):
        if node.name not in work.computed:
            continue
        began, shard = time.perf_counter(), node.shard(work.split, work.number)
        is_kept, rejects = (node, work.split) in pipeline.kept, lot.rejects.get(node.name, {})
        if node.name in work.unnoted or (rejects and is_kept):
            shard.note_rejects(rejects)
        elif rejects:
            _require_known(rejects, Result(shard.folder.address))
        if node in loaded:
            loaded[node].precision.leave_in(shard.folder)
        if node.name in lot.failed:
            note_failures(shard, lot.failed[node.name], lot.skipped[node.name])
        if is_kept:
            shard.write(lot.rows[node.name])
        lot.spent("write", time.perf_counter() - began, node.name)


def _require_known(rejects: Mapping[str, str], result: Result) -> None:
    """An earlier step has read these files, so a new failure would drop an image without a word."""
    known = result.facts["rejects"] if result.is_stored else result.noted_rejects()
    for key in sorted(rejects.keys() - known.keys()):
        raise StorageError(f"The image {key} was read earlier, and now cannot be: {rejects[key]}. Run again.")
