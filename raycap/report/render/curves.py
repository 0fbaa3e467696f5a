"""Plots of training runs and of thresholds."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from raycap.concepts.matrices import Gold
from raycap.metrics.concept_f1 import f1_from_counts
from raycap.report.render.charts import Axis, Chart, Series, chart

_POINTS = 60
_SPLIT_COLOURS = {"valid": 1, "dev": 2}

Curve = tuple[Sequence[float] | np.ndarray, Sequence[float] | np.ndarray]


class Training(NamedTuple):
    step: str
    charts: list[Chart]
    epochs: int
    kept: int | None
    train_loss: float | None
    """The mean over the last epoch."""
    valid_kept: float | None
    valid_last: float | None
    by_quality: bool
    """Whether the two validation figures are scores, and not losses."""


def training_summary(step: str, history: Mapping[str, Any], kept: int | None, by_quality: bool) -> Training:
    last = history["losses"][-history["steps_per_epoch"] :]
    start, *valid = (
        -loss if by_quality and loss else loss
        for loss in (history.get("start_loss"), *history["valid_losses"])
    )
    return Training(
        step,
        training_charts(step, history, kept, by_quality),
        len(valid),
        kept,
        float(np.mean(last)) if last else None,
        [start, *valid][kept] if kept is not None and kept <= len(valid) else None,
        valid[-1] if valid else None,
        by_quality,
    )


def training_charts(step: str, history: Mapping[str, Any], kept: int | None, by_quality: bool) -> list[Chart]:
    """`history` is history.json. A step that validates by quality stores its negative as the loss."""
    steps, per_epoch = len(history["losses"]), history["steps_per_epoch"]
    valid, across = np.array(history["valid_losses"], float), Axis("epoch", whole=steps >= 2 * per_epoch)
    epochs = np.arange(1, len(valid) + 1)
    note = f"The line marks epoch {kept} of {len(valid)}, whose weights are kept." if kept else ""
    note = "No epoch beat the starting model, which is kept." if kept == 0 else note

    def smoothed(name: str, values: Sequence[float]) -> Series:
        # A figure that begins later than the losses still ends with them.
        places = np.arange(steps - len(values) + 1, steps + 1) / per_epoch
        return Series(name, _pooled(places), _pooled(np.array(values, float)))

    losses = [smoothed("train", history["losses"])]
    if by_quality:
        quality = Series("valid", epochs, -valid, "joined", 1)
        charts = [
            chart(f"{step}: validation quality", [quality], across, Axis("quality"), note, kept),
            chart(f"{step}: loss", losses, across, Axis("training loss", log=True)),
        ]
    else:
        losses.append(Series("valid", epochs, valid, "joined", 1))
        charts = [chart(f"{step}: loss", losses, across, Axis("loss", log=True), note, kept)]
    return charts + [
        chart(f"{step}: {name}", [smoothed("", values)], across, Axis(name))
        for name, values in history.get("figures", {}).items()
        if values
    ]


def _pooled(values: np.ndarray) -> np.ndarray:
    """The means of runs of steps, which calms the line and bounds its length."""
    if len(values) <= _POINTS:
        return values
    return np.array([part.mean() for part in np.array_split(values, _POINTS)])


def f1_curve(scores: np.ndarray, gold: Gold) -> Curve:
    """Mean F1 at 99 thresholds, from 0 to 1 or across the scores' own range, in one pass over the cells."""
    grid = np.linspace(min(0, scores.min()), max(1, scores.max()), 101)[1:-1].astype(scores.dtype)
    rows, columns = np.nonzero(scores >= grid[0])
    slots = rows * len(grid) + np.searchsorted(grid, scores[rows, columns], side="right") - 1

    def reaching(places: np.ndarray) -> np.ndarray:
        counts = np.bincount(places, minlength=len(scores) * len(grid)).reshape(len(scores), -1)
        return counts[:, ::-1].cumsum(axis=1)[:, ::-1]

    hits = reaching(slots[gold.present[rows, columns]])
    return grid, f1_from_counts(hits, reaching(slots), gold.sizes[:, None]).mean(axis=0)


def threshold_chart(step: str, curves: Mapping[str, Curve], threshold: float, note: str) -> Chart:
    series = [Series(split, *curve, colour=_SPLIT_COLOURS.get(split, 0)) for split, curve in curves.items()]
    return chart(f"{step}: F1 by threshold", series, Axis("threshold"), Axis("F1"), note, threshold)


def per_concept_chart(step: str, thresholds: Sequence[float]) -> Chart:
    counts, edges = np.histogram(thresholds, 40, (min(0, *thresholds), max(1, *thresholds)))
    shared = np.unique(thresholds, return_counts=True)[1].max()
    note = f"Each of {len(thresholds):,} concepts has its own."
    note += f" {shared:,} have the same value." if shared > 1 else ""
    bars = [Series("", edges, counts, "bars")]
    return chart(f"{step}: thresholds", bars, Axis("threshold"), Axis("concepts", whole=True), note)
