"""`threshold`: from scores to concepts, by a fixed threshold or by thresholds chosen on labelled images."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from raycap.concepts.cells import Cells
from raycap.concepts.matrices import Gold, concept_lists
from raycap.concepts.per_label import per_label_thresholds
from raycap.concepts.shrinkage import shrunk_thresholds
from raycap.concepts.thresholds import (
    best_threshold,
    f1_curve,
    likeliest,
    macro_f1_thresholds,
    sensitive_thresholds,
    with_likeliest_on_top,
)
from raycap.errors import InputError
from raycap.steps.concepts.tuned import Tuned
from raycap.steps.core.combiner import Combiner
from raycap.steps.core.contract import Context, Facts, Input, Node
from raycap.steps.core.stage import Compute, Site, Stage


class Threshold(Combiner, Tuned):
    kind = "threshold"
    yields = "concepts"
    searches = True

    scores: Annotated[str, Input("scores")]
    """The step that gives each concept's score."""
    value: float | None = None
    """A fixed threshold. Without it, the threshold is searched for."""
    per_concept: dict[str, float] = Field(default_factory=dict)
    """Fixed thresholds by CUI or label name. `value` then serves the other concepts."""
    search: Literal["exact", "grid", "per_label", "shrunk", "macro_f1"] = "exact"
    """`exact` finds the best single threshold, and `grid` the best of a grid. `per_label` finds one for each
    concept, and `shrunk` pulls those toward the single one. All of these maximise the F1 of each image.
    `macro_f1` gives each concept the threshold of its own best F1, which suits rare labels."""
    sensitivity: float | None = Field(None, gt=0, le=1)
    """A target such as 0.9, in place of `search`. Each concept gets the highest threshold that is expected to
    find this share of new images that have it. A concept that no image has gets the best single threshold."""
    grid_step: float = Field(0.01, ge=1e-4, le=0.5)
    """The spacing of the thresholds that `grid` tries."""
    folds: int = Field(5, ge=2, le=100)
    """The folds of the cross-validation by which `shrunk` chooses how far to pull."""
    tune_on: Literal["valid", "dev"] = "valid"
    """The split on which the threshold is chosen."""
    never_empty: bool = False
    """Whether each image keeps its likeliest concept, even below the threshold. It suits a corpus in which
    every image has one."""

    @property
    def fits(self) -> bool:
        return self.value is None

    def memorises(self) -> tuple[str, ...]:
        is_per_label = self.sensitivity or self.search in ("per_label", "shrunk", "macro_f1")
        return (self.tune_on,) if self.fits and is_per_label else ()

    def check(self, node: Node) -> None:
        if self.per_concept and self.fits:
            raise InputError("`per_concept` needs a `value` for the concepts that it does not name")
        if self.sensitivity and (not self.fits or self.search != "exact"):
            raise InputError("`sensitivity` chooses the thresholds, so leave out `value` and `search`")
        super().check(node)

    def fit(self, context: Context) -> Facts:
        scores, gold, vocabulary = self.labelled_scores(context)
        if not self.sensitivity:
            return self._choose(scores, gold)
        positives = dict(zip(vocabulary, gold.present.sum(axis=0).tolist(), strict=True))
        return self._choose(scores, gold) | {"positives": positives}

    def _choose(self, scores: np.ndarray, gold: Gold) -> Facts:
        """`threshold` is one number, or one for each concept."""
        if self.never_empty:
            scores = with_likeliest_on_top(scores)
        given = gold.masked(scores), gold.present, gold.sizes
        if self.sensitivity:
            return {"threshold": sensitive_thresholds(*given, self.sensitivity).tolist()}
        if self.search == "grid":
            return self._best_of_grid(f1_curve(*given, self._grid()))
        if self.search == "per_label":
            return {"threshold": per_label_thresholds(*given).tolist()}
        if self.search == "macro_f1":
            return {"threshold": macro_f1_thresholds(*given).tolist()}
        if self.search == "shrunk":
            thresholds, strength = shrunk_thresholds(*given, folds=self.folds)
            return {"threshold": thresholds.tolist(), "strength": strength if np.isfinite(strength) else None}
        return {"threshold": best_threshold(*given)}

    def _grid(self) -> list[float]:
        return np.arange(self.grid_step, 1 - 1e-9, self.grid_step).round(6).tolist()

    def _best_of_grid(self, curve: list[float]) -> Facts:
        return {
            "threshold": max(zip(curve, self._grid(), strict=True))[1],
            "grid": self._grid(),
            "grid_f1": curve,
        }

    def stage(self, site: Site) -> Stage:
        cuis = site.vocabulary(source := site.node.input("scores"))
        return Stage([source], partial(self._cutter, self.limits(site.node, cuis), cuis))

    def limits(self, node: Node, vocabulary: Sequence[str]) -> Any:
        """One number, or one for each column of the scores."""
        if self.value is None:
            return node.fit.facts["threshold"]
        return (
            [self.per_concept.get(cui, self.value) for cui in vocabulary] if self.per_concept else self.value
        )

    def tuning_split(self) -> str | None:
        return self.tune_on if self.fits else None

    def combines(self) -> bool:
        return self.split is None if self.fits else not self.per_concept

    def lowest_score(self) -> float:
        if self.value is None or self.never_empty:
            return -np.inf
        return min([self.value, *self.per_concept.values()])

    def combine(self, node: Node, cells: Cells, inputs: Sequence[np.ndarray]) -> np.ndarray:
        if self.value is not None:
            scores = cells.as_matrix(inputs[0]) if self.never_empty else inputs[0]
            return self._cut(scores, self.value).ravel()
        scores, (rows, gold) = cells.as_matrix(inputs[0]), cells.tuning[self.tune_on]
        return self._cut(scores, self._choose(scores[rows], gold)["threshold"]).ravel()

    def _cut(self, scores: np.ndarray, threshold: Any) -> np.ndarray:
        reaching = scores >= np.asarray(threshold, scores.dtype)
        return reaching | likeliest(scores) if self.never_empty else reaching

    def _cutter(self, threshold: Any, vocabulary: list[str]) -> Compute:
        return lambda ids, scores: concept_lists(self._cut(scores, threshold), scores, vocabulary)
