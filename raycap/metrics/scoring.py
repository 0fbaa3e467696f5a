"""Scores a table of predictions against the gold one, joined by image ID."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from raycap.errors import InputError, sample, suggest
from raycap.metrics import concept_f1, rouge
from raycap.metrics.catalogue import NAMES, PROFILES


class Metric(NamedTuple):
    task: str
    per_image: Callable[[Sequence[Any], Sequence[Any]], np.ndarray]
    """From predictions and gold to a score for each image, with NaN for one that does not count."""
    manual: bool = False
    """Whether its gold is the table of manual concepts."""
    official: bool = True


METRICS = {
    "f1": Metric("concepts", concept_f1.f1),
    "f1_secondary": Metric("concepts", concept_f1.f1_secondary, manual=True),
    "f1_masked": Metric("concepts", concept_f1.f1_masked, official=False),
    "rouge1": Metric("captions", rouge.rouge1),
}
"""What a job always scores. Further caption metrics are in `catalogue`, and run when they are asked for."""


def metrics_for(task: str, has_manual: bool) -> list[str]:
    return [
        name for name, metric in METRICS.items() if metric.task == task and (has_manual or not metric.manual)
    ]


def require_metrics(names: Collection[str], task: str, has_manual: bool) -> None:
    for name in names:
        if (scored := task_scored_by(name)) != task:
            raise InputError(f"{name} scores {scored}, and these are {task}.")
        if name in METRICS and METRICS[name].manual and not has_manual:
            raise InputError(f"{name} needs the table of manual concepts.")


def task_scored_by(name: str) -> str:
    if name not in METRICS and name not in NAMES:
        raise InputError(f"There is no metric '{name}'. {suggest(name, {*METRICS, *NAMES, *PROFILES})}")
    return METRICS[name].task if name in METRICS else "captions"


def require_same_ids(predicted: Collection[str], gold: Collection[str]) -> None:
    if missing := [key for key in gold if key not in predicted]:
        raise InputError(f"The predictions lack {len(missing):,} IDs of the gold table: {sample(missing)}.")
    if unknown := [key for key in predicted if key not in gold]:
        raise InputError(f"The predictions have {len(unknown):,} IDs that the gold lacks: {sample(unknown)}.")


def per_image(
    names: Sequence[str],
    predicted: Mapping[str, Any],
    gold: Mapping[str, Any],
    manual: Mapping[str, Any] | None = None,
) -> dict[str, np.ndarray]:
    """Each metric's scores, in the order of `gold`."""
    require_same_ids(predicted, gold)
    ordered = [predicted[key] for key in gold]
    return {
        name: METRICS[name].per_image(
            ordered,
            [(manual or {}).get(key, ()) for key in gold] if METRICS[name].manual else list(gold.values()),
        )
        for name in names
    }


def means(scores: Mapping[str, np.ndarray]) -> dict[str, float | None]:
    """None where no image counts."""
    return {name: None if np.isnan(each).all() else float(np.nanmean(each)) for name, each in scores.items()}
