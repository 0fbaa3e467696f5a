"""The sections for a clinical reader: the run's own scores beside another corpus's, subgroups, and each
label's operating point. All come from metrics.json."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from raycap.report.render.charts import Axis, Chart, Scale, Series, chart
from raycap.report.render.examples import clipped
from raycap.report.render.scores import Board, Score, scale_for

RATES = {"sensitivity": "sensitivity", "specificity": "specificity", "ppv": "PPV", "npv": "NPV"}

_LISTED, _PLOTTED, _METRICS = 200, 15, 5
_DIAGONAL = Series("", [0, 1], [0, 1], "rule")


class Pair(NamedTuple):
    name: str
    own: Score
    """On the run's own corpus."""
    other: Score


class Beside(NamedTuple):
    """An evaluation, beside the run that it applies."""

    run: str
    split: str | None
    """Of the run, if it was scored on any."""
    size: Mapping[str, Any] | None
    metrics: list[Pair]
    aurocs: list[Pair]
    """Of each label."""
    notes: Sequence[str]
    overlap: Mapping[str, Mapping[str, int] | None]
    has_other_labels: bool
    """Whether the two sides' concepts were scored on different labels."""
    unfamiliar: Mapping[str, float] | None

    @staticmethod
    def scale(pairs: Sequence[Pair]) -> Scale:
        return scale_for((score for pair in pairs for score in (pair.own, pair.other)), ticks=4)


class Group(NamedTuple):
    value: str
    images: int
    patients: int | None
    too_small: bool
    scores: dict[str, Score]
    labels: Mapping[str, Mapping[str, Any]]


class Breakdown(NamedTuple):
    """The subgroups of one column."""

    column: str
    groups: list[Group]
    hidden: int
    """How many small groups a shareable page leaves out, whose names may tell who is in them."""

    def scale(self, metric: str, whole: Score) -> Scale:
        return scale_for([whole, *(group.scores[metric] for group in self.groups)], ticks=4)

    @property
    def labels(self) -> list[str]:
        return sorted({label for group in self.groups for label in group.labels})[:_PLOTTED]


class OperatingPoints(NamedTuple):
    split: str
    labels: dict[str, Mapping[str, Any]]
    """The commonest, each with its figures."""
    total: int
    roc: list[Chart]
    calibration: list[Chart]


def score_in(figures: Mapping[str, Any], name: str) -> Score:
    return Score(figures.get(name), figures.get("intervals", {}).get(name))


def headline_metrics(board: Board) -> list[str]:
    """The first few that have an interval. The board's own comes first."""
    known = board.own.entry.intervals.get(board.split, {})
    return [name for name in dict.fromkeys([board.metric, *known]) if name != "f1_masked"][:_METRICS]


def beside_of(metrics: Mapping[str, Any], boards: Sequence[Board], notes: Sequence[str]) -> Beside:
    def auroc(figures: Mapping[str, Any]) -> Score:
        return Score(figures.get("auroc"), figures.get("auroc_interval"))

    run, labels = metrics["run"], metrics.get("labels", {}).get("test", {})
    pairs = [
        Pair(name, Score(run["scores"].get(name), run["intervals"].get(name)), Score(*score[:2]))
        for board in boards
        for name in board.own.entry.intervals.get(board.split, {})
        if (score := board.own.entry.score(board.split, name)).mean is not None
    ]
    ranked = [label for label in labels if labels[label]["auroc"] is not None]
    aurocs = [
        Pair(label, auroc(run["labels"].get(label, {})), auroc(labels[label]))
        for label in sorted(ranked, key=lambda label: -labels[label]["support"])[:_PLOTTED]
    ]
    differ = any(metrics["label_names"][kind] for kind in ("only_in_run", "unknown"))
    shared = notes, metrics["overlap"], differ, metrics.get("unfamiliar")
    return Beside(run["name"], run["split"], run["size"], pairs, aurocs, *shared)


def breakdowns_of(metrics: Mapping[str, Any], boards: Sequence[Board], shareable: bool) -> list[Breakdown]:
    names, found = [name for board in boards for name in headline_metrics(board)], []
    for column, values in metrics.get("subgroups", {}).items():
        groups = [
            Group(
                value,
                each["images"],
                each["patients"],
                each["too_small"],
                {name: score_in(each, name) for name in names},
                each.get("labels", {}),
            )
            for value, each in values.items()
            if not (shareable and each["too_small"])
        ]
        found.append(Breakdown(column, groups, len(values) - len(groups)))
    return found


def operating_points_of(
    metrics: Mapping[str, Any], split: str, names: Mapping[str, str]
) -> OperatingPoints | None:
    if not (table := metrics.get("operating_points", {}).get(split)):
        return None
    listed = sorted(table, key=lambda label: -table[label]["positives"])[:_LISTED]
    roc, calibration = [], []
    for label in [label for label in listed if table[label].get("roc")][:_PLOTTED]:
        title, figures = clipped(names.get(label, label), 60), table[label]
        roc.append(_roc(title, figures, metrics["labels"][split][label]))
        calibration += [_calibration(title, figures["calibration"])] if figures["calibration"] else []
    return OperatingPoints(split, {label: table[label] for label in listed}, len(table), roc, calibration)


def _roc(title: str, figures: Mapping[str, Any], ranking: Mapping[str, Any]) -> Chart:
    curve, interval = figures["roc"], ranking["auroc_interval"]
    series = [
        _DIAGONAL,
        Series("", curve["false_positive_rate"], curve["sensitivity"]),
        Series("as predicted", [1 - figures["specificity"]], [figures["sensitivity"]], "dots", 1),
    ]
    note = f"AUROC {ranking['auroc']:.3f}" + (" ({:.3f} to {:.3f})".format(*interval) if interval else "")
    return chart(title, series, Axis("1 \N{MINUS SIGN} specificity"), Axis("sensitivity"), note)


def _calibration(title: str, curve: Mapping[str, Sequence[float]]) -> Chart:
    series = [_DIAGONAL, Series("", curve["predicted"], curve["observed"], "joined")]
    note = f"The images behind each point: {', '.join(f'{count:,}' for count in curve['images'])}."
    return chart(title, series, Axis("predicted probability"), Axis("share that has it"), note)
