"""`raycap.duplicates`."""

from typing import Any

import numpy as np

from raycap.errors import InputError
from raycap.files import Place
from raycap.progress import Progress
from raycap.retrieval.thumbnails import SIDE
from raycap.searching.copies import SIMILARITY, groups_of
from raycap.searching.embedded_run import EmbeddedRun, shards_of
from raycap.searching.page import Tile, require_page, write_page

LEAST_SIMILARITY = 0.5


def duplicates(
    run: Place,
    *,
    similarity: float = SIMILARITY,
    page: Place | None = None,
    data: Place | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """The IDs of an `embed` run that show the same picture, even resized or recompressed, under `groups`.

    `similarity` is how alike two images' edges must be, up to 1. `page` and `data` are as in `search`.
    """
    if not LEAST_SIMILARITY <= similarity <= 1:
        raise InputError(f"similarity must be from {LEAST_SIMILARITY} to 1, not {similarity}.")
    require_page(page, data)
    ids, thumbnails = _thumbnails(embedded := EmbeddedRun(run))
    with Progress(progress).meter("Comparing", len(ids)) as meter:
        groups = [[ids[row] for row in rows] for rows in groups_of(thumbnails, similarity, meter.update)]
    outcome: dict[str, Any] = {"groups": groups, "images": len(ids)}
    if page:
        sections = {f"Group {number:,}": list(map(Tile, group)) for number, group in enumerate(groups, 1)}
        outcome["page"] = write_page(page, embedded, data, "Duplicates", sections)
    return outcome


def _thumbnails(run: EmbeddedRun) -> tuple[list[str], np.ndarray]:
    node = next((each for each in run.graph.nodes.values() if each.step.yields == "thumbnails"), None)
    if node is None:
        raise InputError(
            f"Copies are found by their thumbnails, and the job of {run.folder.address} made none. "
            "Add `thumbnails: {use: thumbnail, images: pixels}` to its steps, and run it again."
        )
    ids, content = list[str](), bytearray()
    for shard in shards_of(run.result(node)):
        rows = shard.read()
        ids += rows.ids
        content += rows.values.tobytes()  # It grows in place, where joining arrays would hold all twice.
    return ids, np.frombuffer(content, np.uint8).reshape(-1, SIDE, SIDE)
