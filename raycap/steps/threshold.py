"""`threshold`: from scores to concepts, with one threshold chosen on labelled images."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from raycap.concepts.matrices import Gold, concept_lists, gold_of
from raycap.concepts.thresholds import best_threshold, mean_f1
from raycap.errors import InputError
from raycap.steps.base import Facts, Input, RayStep
from raycap.steps.context import Context
from raycap.steps.mapping import Compute, map_rows
from raycap.store.shards import read_all


class Threshold(RayStep):
    kind = "threshold"
    yields = "concepts"
    work = "tasks"
    learns = "concepts"

    scores: Annotated[str, Input("scores")]
    search: Literal["exact", "grid"] = "exact"
    grid_step: float = Field(0.01, ge=1e-4, le=0.5)
    value: float | None = None

    @property
    def fits(self) -> bool:
        return self.value is None

    def fit_splits(self) -> tuple[str, ...]:
        return ("valid",)

    def fit(self, context: Context) -> Facts:
        source, labels = context.node.input("scores"), context.corpus.labels("valid", "concepts")
        rows = read_all(source.shards("valid"), only=labels)
        if not rows.ids:
            raise InputError("No image of the valid split is both readable and labelled.")
        gold = gold_of([labels[key] for key in rows.ids], source.rows["valid"].facts["vocabulary"])
        if self.search == "exact":
            return {"threshold": best_threshold(rows.values, *gold)}
        return self._search_grid(context, rows.values, gold)

    def _search_grid(self, context: Context, scores: np.ndarray, gold: Gold) -> Facts:
        from raycap.engine.blocks import evaluate_in_blocks

        grid = np.arange(self.grid_step, 1 - 1e-9, self.grid_step).round(6).tolist()
        curve = evaluate_in_blocks(_f1_at, (scores, gold), grid, context.placement.workers)
        return {"threshold": max(zip(curve, grid, strict=True))[1], "grid": grid, "grid_f1": curve}

    def apply(self, context: Context, splits: Sequence[str]) -> dict[str, Facts]:
        source = context.node.input("scores")
        threshold = context.node.fit.facts["threshold"] if self.value is None else self.value
        build = partial(_cutter, threshold, source.rows[splits[0]].facts["vocabulary"])
        return map_rows(context, splits, [source], build)


def _f1_at(shared: tuple[np.ndarray, Gold], thresholds: Sequence[float]) -> list[float]:
    scores, gold = shared
    return [mean_f1(scores >= threshold, *gold) for threshold in thresholds]


def _cutter(threshold: Any, vocabulary: list[str]) -> Compute:
    return lambda ids, scores: concept_lists(
        scores >= np.asarray(threshold, scores.dtype), scores, vocabulary
    )
