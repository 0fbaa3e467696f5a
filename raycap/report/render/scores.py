"""A task's leaderboard, and its scores by modality."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from raycap.metrics.intervals import Z, standard_error
from raycap.report.render.charts import Scale, scale_of
from raycap.report.render.modalities import SEVERAL, UNSTATED

SHUFFLED = "_shuffled"
# With fewer patients, a normal interval misleads.
_FEWEST = 10


class Score(NamedTuple):
    mean: float | None = None
    interval: Sequence[float] | None = None
    shuffled: float | None = None
    blind: float | None = None
    """That of the best prediction that is the same for every image."""

    def values(self) -> list[float]:
        marks = self.mean, *(self.interval or ()), self.shuffled, self.blind
        return [each for each in marks if each is not None]


@dataclass(frozen=True)
class Entry:
    """A scored step. Its means and intervals are by split, and then by metric."""

    name: str
    kind: str
    submitted: bool
    ceiling: bool
    means: Mapping[str, Mapping[str, float | None]]
    intervals: Mapping[str, Mapping[str, Sequence[float] | None]]
    blind: Mapping[str, Mapping[str, float | None]] = field(default_factory=dict)
    controls: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """As in metrics.json, by split."""
    chosen_on: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By split, what chose something on its labels."""

    def control(self, split: str, name: str) -> Score:
        own = self.controls.get(split, {})
        return Score(own.get(name), own.get("intervals", {}).get(name))

    def score(self, split: str, metric: str) -> Score:
        means = self.means.get(split, {})
        return Score(
            means.get(metric),
            self.intervals.get(split, {}).get(metric),
            means.get(metric + SHUFFLED),
            self.blind.get(split, {}).get(metric) if metric in means else None,
        )


class Row(NamedTuple):
    entry: Entry
    score: Score
    lead: Score
    """Over the submitted step, image by image."""
    by_modality: list[Score]


class Board(NamedTuple):
    task: str
    split: str
    """The split that ranks the steps."""
    metric: str
    splits: list[str]
    metrics: list[str]
    images: int
    modalities: list[tuple[str, int]]
    rows: list[Row]
    blind: str | list[str] | None = None
    """The blind prediction for its metric."""
    patients: int | None = None
    """How many its images are of, if that is known."""

    @property
    def own(self) -> Row:
        """The submitted step's row, or the best if that step has no score."""
        return next((row for row in self.rows if row.entry.submitted and row.score.values()), self.rows[0])

    @property
    def controls(self) -> list[str]:
        """The figures that the submitted step has beside its metrics."""
        given = self.own.entry.controls.get(self.split, {})
        return [name for name in given if name not in ("intervals", *self.metrics)]

    @property
    def scale(self) -> Scale:
        return scale_for((row.score for row in self.rows), ticks=5)

    @property
    def modality_scale(self) -> Scale:
        return scale_for(self.own.by_modality, ticks=3)


def scale_for(scores: Iterable[Score], ticks: int) -> Scale:
    """It spans at least a tenth of the best value, so that a tiny difference looks tiny."""
    values = [value for score in scores for value in score.values()] or [0.0]
    return scale_of([*values, max(values) - abs(max(values)) / 10], ticks=ticks)


def leaderboard(
    task: str,
    entries: Sequence[Entry],
    modalities_of: Callable[[str], list[str]],
    per_image: Callable[[str, str, str], np.ndarray | None],
    patients_of: Callable[[str], np.ndarray | None] = lambda split: None,
) -> Board | None:
    """`modalities_of(split)`, `per_image(step, split, metric)` and `patients_of(split)` list the split's
    images in one order.

    One step's scores are in memory at a time, beside the submitted step's.
    """
    splits = [name for name in ("valid", "dev", "test") if any(each.means.get(name) for each in entries)]
    if not splits:
        return None
    first = sorted(entries, key=lambda each: not each.submitted)
    split = next(name for each in first for name in reversed(splits) if each.means.get(name))
    names = list(dict.fromkeys(name for each in first for means in each.means.values() for name in means))
    metrics = [name for name in names if not (name.endswith(SHUFFLED) and name[: -len(SHUFFLED)] in names)]
    metric = next((name for name in metrics if name + SHUFFLED in names), metrics[0])

    kinds = np.array(modalities_of(split))
    counts = sorted(Counter(kinds.tolist()).most_common(), key=lambda each: each[0] in (SEVERAL, UNSTATED))
    groups = [kinds == name for name, _ in counts]
    submitted = per_image(first[0].name, split, metric) if first[0].submitted else None
    patients = np.arange(len(kinds)) if (known := patients_of(split)) is None else known

    def row(entry: Entry) -> Row:
        scores = submitted if entry.submitted else per_image(entry.name, split, metric)
        if scores is None:
            return Row(entry, entry.score(split, metric), Score(), [Score()] * len(groups))
        lead = Score() if submitted is None or entry.submitted else estimate(scores - submitted, patients)
        by_modality = [estimate(scores[group], patients[group]) for group in groups]
        return Row(entry, entry.score(split, metric), lead, by_modality)

    rows = sorted(map(row, first), key=lambda each: (each.score.mean is None, -(each.score.mean or 0)))
    return Board(task, split, metric, splits, metrics, len(kinds), counts, rows)


def estimate(scores: np.ndarray, patients: np.ndarray) -> Score:
    """The mean, with a normal 95% interval cut to the scores' range. An image with NaN does not count."""
    counted, patients = scores[np.isfinite(scores)], patients[np.isfinite(scores)]
    if len(np.unique(patients)) < _FEWEST:
        return Score(float(counted.mean()) if len(counted) else None)
    mean, margin = counted.mean(), Z * standard_error(counted, patients)
    return Score(float(mean), np.clip([mean - margin, mean + margin], counted.min(), counted.max()).tolist())
