"""`calibrate`: turns scores into probabilities that match how often each label is present (Platt scaling).

It fits a logistic curve to each label's scores on held-out images. The curve keeps the order of the images,
and so each label's AUROC. Scores between 0 and 1 are taken as probabilities, and any others as logits.
"""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from raycap.settings import Settings
from raycap.steps.concepts.tuned import Tuned
from raycap.steps.core.contract import Context, Facts, Input
from raycap.steps.core.stage import Compute, Site, Stage, StagedStep


class Curves(Settings):
    """Each is a slope and an intercept, which apply to the logit of a score."""

    by_label: dict[str, tuple[float, float]] = Field(default_factory=dict)
    """The curves, by CUI or label name."""
    other: tuple[float, float] = (1, 0)
    """The curve of any other label."""
    margin: float = Field(1e-7, ge=0, lt=0.5)
    """How far a score is kept from 0 and from 1. With 0, the scores are logits already."""


class Calibrate(StagedStep, Tuned):
    kind = "calibrate"
    yields = "scores"
    work = "tasks"
    follows = True

    scores: Annotated[str, Input("scores")]
    """The step whose scores are calibrated."""
    tune_on: Literal["valid", "dev"] = "valid"
    """The split on which the curves are fitted."""
    min_images: int = Field(10, ge=1)
    """A label gets a slope of its own if this many images have it and this many lack it. A rarer one gets
    the slope of all labels together."""
    curves: Curves | None = None
    """Fixed curves, in place of fitted ones. `raycap refit` sets them."""

    @property
    def fits(self) -> bool:
        return self.curves is None

    def memorises(self) -> tuple[str, ...]:
        return (self.tune_on,) if self.fits else ()

    def fit(self, context: Context) -> Facts:
        from raycap.concepts.calibration import fit_curves, margin_of

        scores, gold, labels = self.labelled_scores(context)
        curves, other = fit_curves(scores, gold, margin := margin_of(scores), self.min_images)
        return {
            "curves": {"by_label": dict(zip(labels, curves, strict=True)), "other": other, "margin": margin}
        }

    def stage(self, site: Site) -> Stage:
        labels = site.vocabulary(source := site.node.input("scores"))
        curves = self.curves or Curves(**site.node.fit.facts["curves"])
        return Stage([source], partial(_calibrator, curves, labels), facts={"vocabulary": labels})


def _calibrator(curves: Curves, labels: Sequence[str]) -> Compute:
    from raycap.concepts.calibration import Curve, calibrated

    own = [Curve(*curves.by_label.get(label, curves.other)) for label in labels]
    return lambda ids, scores: calibrated(scores, own, curves.margin)
