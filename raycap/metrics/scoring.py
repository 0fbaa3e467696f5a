"""Scores a table of predictions against the gold one, joined by image ID."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from raycap.corpus.submissions import caption_of, concepts_of
from raycap.errors import InputError, sample
from raycap.metrics.by_label import Columns
from raycap.metrics.intervals import bootstrap_interval, bounded_interval
from raycap.metrics.metric import OfLabels
from raycap.metrics.registry import METRICS, metric_named, of_labels_in


def metrics_for(task: str, has_manual: bool) -> list[str]:
    """Those that every job reports."""
    return [
        name
        for name, each in METRICS.items()
        if each.per_image and each.task == task and (has_manual or not each.manual)
    ]


def label_metrics(has_scores: bool) -> list[str]:
    return [each.name for each in of_labels_in(METRICS) if has_scores or not each.ranks]


def require_metrics(names: Collection[str], task: str, has_manual: bool) -> None:
    for metric in map(metric_named, names):
        if metric.task != task:
            raise InputError(f"{metric.name} scores {metric.task}, and these are {task}.")
        if metric.manual and not has_manual:
            raise InputError(f"{metric.name} needs the table of manual concepts.")


def as_submitted(task: str, ids: Iterable[str], predictions: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """What a submission would say of these images, given a step's rows."""
    submitted: Any = concepts_of if task == "concepts" else caption_of
    return {key: submitted(predictions.get(key)) for key in ids}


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
    columns: Columns | None = None,
) -> dict[str, np.ndarray]:
    """Each metric's scores, in the order of `gold`. `columns` has each label's scores, in that order too."""
    require_same_ids(predicted, gold)
    ordered = [predicted[key] for key in gold]
    truth = {False: list(gold.values()), True: [(manual or {}).get(key, ()) for key in gold]}
    scores = {}
    for each in map(metric_named, names):
        if isinstance(each, OfLabels):
            scores[each.name] = each.shares((columns or {}) if each.ranks else ordered, truth[False])
        elif each.per_image:
            scores[each.name] = each.per_image(ordered, truth[each.manual])
    return scores


def interval_of(name: str, scores: np.ndarray, patients: np.ndarray | None = None) -> list[float] | None:
    """`patients` has a number for each image's patient."""
    counted = scores[is_counted := ~np.isnan(scores)]
    # A few patients that all score 1 leave nothing to resample, and yet prove little.
    is_perfect = name.startswith("f1") and (counted == 1).all()
    if len(counted) and (is_perfect or (patients is not None and of_labels_in([name]))):
        each_own = np.arange(len(counted))
        return bounded_interval(counted, each_own if patients is None else patients[is_counted])
    interval = bootstrap_interval(scores, patients)
    # Resampling the shares of a rare label may stray past 0 or 1.
    return np.clip(interval, 0, 1).tolist() if interval and of_labels_in([name]) else interval


def means(scores: Mapping[str, np.ndarray]) -> dict[str, float | None]:
    """None where no image counts."""
    return {name: None if np.isnan(each).all() else float(np.nanmean(each)) for name, each in scores.items()}
