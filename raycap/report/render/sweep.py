"""What a sweep tried, and how each setting bears on the score."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from raycap.report.render.charts import Axis, Chart, Scale, Series, chart, scale_of
from raycap.report.render.scores import Score

_OUTCOME = ("trial", "score", "status", "error")
_BEST = 10
_SETTINGS = 12
_VALUES = 12


class Choices(NamedTuple):
    """A setting that is no number. Each value has its best score, and its trials' range as the interval."""

    setting: str
    values: list[tuple[str, Score]]
    distinct: int
    scale: Scale


class Search(NamedTuple):
    aim: str
    method: str | None
    statuses: dict[str, int]
    settings: list[str]
    """The first few of `setting_count`."""
    setting_count: int
    best: list[tuple[list[Any], float]]
    charts: list[Chart]
    choices: list[Choices]
    errors: list[tuple[str, int]]


def search_of(table: Mapping[str, Sequence[Any]], aim: str, method: str | None) -> Search:
    """`table` has the columns of results.parquet, whose rows come best first."""
    swept = [name for name in table if name not in _OUTCOME]
    settings, scores = swept[:_SETTINGS], np.array(table["score"], float)
    scored = np.flatnonzero(has_score := np.isfinite(scores).tolist())
    charts, choices = [_progress(np.array(table["trial"])[scored] + 1, scores[scored], aim)], []
    for name in settings:
        values = list(compress(table[name], has_score))
        if set(map(type, values)) <= {int, float}:
            charts.append(_scatter(name, np.array(values, float), scores[scored]))
        else:
            choices.append(_choices(name, values, scores[scored]))
    return Search(
        aim,
        method,
        dict(Counter(table["status"])),
        settings,
        len(swept),
        [([table[name][row] for name in settings], float(scores[row])) for row in scored[:_BEST].tolist()],
        charts,
        choices,
        Counter(filter(None, table["error"])).most_common(5),
    )


def _progress(trials: np.ndarray, scores: np.ndarray, aim: str) -> Chart:
    order = np.argsort(trials)
    best = np.maximum.accumulate(scores[order])
    series = [
        Series("configuration", trials, scores, "dots"),
        Series("best so far", trials[order].repeat(2)[1:], best.repeat(2)[:-1], colour=1),
    ]
    return chart(
        "The search", series, Axis("configuration", whole=True), Axis("score"), f"The score is {aim}."
    )


def _scatter(setting: str, values: np.ndarray, scores: np.ndarray) -> Chart:
    series = [
        Series("configuration", values, scores, "dots"),
        Series("winner", values[:1], scores[:1], "joined", 1),
    ]
    # Evenly spread values may span a factor of ten too, but then their median is not near the low end.
    crowded = len(values) > 0 and np.median(np.unique(values)) < values.min() + np.ptp(values) / 4
    across = Axis("value", log=bool(crowded), whole=bool((values % 1 == 0).all()))
    return chart(setting, series, across, Axis("score"))


def _choices(setting: str, values: Sequence[Any], scores: np.ndarray) -> Choices:
    groups = defaultdict(list)
    for value, score in zip(values, scores.tolist(), strict=True):
        groups[value].append(score)
    rows = [(value, Score(max(own), (min(own), max(own)))) for value, own in list(groups.items())[:_VALUES]]
    scale = scale_of((value for _, score in rows for value in score.values()), ticks=2)
    return Choices(setting, rows, len(groups), scale)
