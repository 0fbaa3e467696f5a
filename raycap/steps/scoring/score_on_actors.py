"""Scores captions by metrics that need models, on the workers."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import decode
from raycap.engine.kept_models import kept
from raycap.engine.resources import Placement
from raycap.metrics.panel import PanelRecipe
from raycap.metrics.registry import needs_images
from raycap.steps.core.contract import Context
from raycap.steps.core.inference import worker_device
from raycap.steps.core.stage import Compute, Stage
from raycap.store.shards import read_all

Captions = Mapping[str, str]
Content = Callable[[], bytes]


def score_on_pool(
    context: Context, recipe: PanelRecipe, predicted: Mapping[str, Captions]
) -> dict[str, dict[str, np.ndarray]]:
    """`predicted` and the result go by split. Each metric's scores are in the order of the gold table."""
    scores = {}
    for split, captions in predicted.items():
        gold = context.corpus.labels(split, "captions")
        load = partial(_load, recipe, captions, gold, context.placement)
        context.runner.apply(context, split, Stage([], load, reads_files=True))
        columns = read_all(context.node.shards(split)).take(list(gold)).values.T
        scores[split] = dict(zip(recipe.names, columns, strict=True))
    return scores


def _load(recipe: PanelRecipe, captions: Captions, gold: Captions, placement: Placement) -> Compute:
    # bf16 would move the third digit of a score that is compared with published ones.
    device = worker_device(placement, "fp32")
    panel = kept((repr(recipe), device), partial(recipe, device))
    panel.weigh_by(list(gold.values()))

    def compute(ids: list[str], contents: Sequence[Content]) -> np.ndarray:
        """An image without a gold caption gets zeros, which nothing reads."""
        table = np.zeros((len(ids), len(recipe.names)))
        if rows := [row for row, key in enumerate(ids) if key in gold]:
            pixels, readable = _decoded([contents[row] for row in rows], panel.image_size)
            scores = panel([captions[ids[row]] for row in rows], [gold[ids[row]] for row in rows], pixels)
            # No caption matches an image that cannot be read.
            columns = [each * readable if needs_images([name]) else each for name, each in scores.items()]
            table[rows] = np.stack(columns, axis=1)
        return table

    return compute


def _decoded(contents: Sequence[Content], size: int | None) -> tuple[np.ndarray | None, np.ndarray]:
    readable = np.zeros(len(contents), bool)
    if size is None:
        return None, readable
    pixels = np.zeros((len(contents), size, size, 3), np.uint8)
    for row, content in enumerate(contents):
        with suppress(Unreadable):
            pixels[row], readable[row] = decode(content(), size), True
    return pixels, readable
