"""The geometry of small plots. A template draws them as SVG, so their labels are escaped like all text."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_DOT_SPACING = 3


class Scale(NamedTuple):
    low: float
    high: float
    ticks: list[float]
    log: bool = False

    def share(self, values: ArrayLike) -> np.ndarray:
        """From 0 at the low end to 1 at the high end."""
        warp = np.log10 if self.log else np.asarray
        return np.asarray((warp(values) - warp(self.low)) / (warp(self.high) - warp(self.low)))

    def percent(self, value: float) -> float:
        return round(100 * float(self.share(value).clip(0, 1)), 1)


def scale_of(values: Iterable[float], log: bool = False, whole: bool = False, ticks: int = 5) -> Scale:
    """Covers the values with a little room, and has about that many round ticks."""
    known = [float(value) for value in values if math.isfinite(value)] or [0.0, 1.0]
    low, high = min(known), max(known)
    if log and low > 0 and high / low >= 10:
        powers = range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)
        marks = [10.0**power for power in powers[:: -(-len(powers) // ticks)]]
        if len(marks) < 3:
            finer = (each * 10.0**power for power in range(powers[0] - 1, powers[-1] + 1) for each in (1, 3))
            marks = [mark for mark in finer if low <= mark <= high]
        room = (high / low) ** 0.03
        return Scale(low / room, high * room, marks, log=True)
    is_flat = high - low <= 1e-9 * max(abs(low), abs(high))
    room = (abs(low) * 0.1 or 1.0) if is_flat else (high - low) * 0.04
    low, high = low - room if low or is_flat else 0.0, high + room
    rough = (high - low) / (ticks + 0.5)
    power = 10.0 ** math.floor(math.log10(rough))
    step = max(next(each * power for each in (1, 2, 5, 10) if each * power >= rough), whole)
    return Scale(low, high, [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)])


def tick_label(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1000 * size and value % (size / 10) == 0:
            return f"{value / size:g}{suffix}"
    return f"{value:.5g}".replace("e-0", "e-")


class Series(NamedTuple):
    name: str
    x: ArrayLike
    y: ArrayLike
    style: Literal["line", "dots", "joined", "bars", "rule"] = "line"
    colour: int = 0


class Axis(NamedTuple):
    label: str
    log: bool = False
    """Granted where the values are positive and span a factor of ten."""
    whole: bool = False


class Mark(NamedTuple):
    name: str
    path: str
    style: str
    colour: int


@dataclass(frozen=True)
class Chart:
    width: ClassVar[int] = 340
    height: ClassVar[int] = 220
    left: ClassVar[int] = 46
    right: ClassVar[int] = 330
    top: ClassVar[int] = 22
    bottom: ClassVar[int] = 182

    title: str
    note: str
    x_label: str
    y_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[Mark]
    rule: float | None
    """Where an upright line marks a chosen value."""


def chart(
    title: str, series: Sequence[Series], x: Axis, y: Axis, note: str = "", rule: float | None = None
) -> Chart:
    """The `x` of bars are their edges, so there is one more than there are heights."""
    points = [_finite(each) for each in series]
    xs = [end for values, _ in points for end in _ends(values)] + ([] if rule is None else [rule])
    ys = [end for _, values in points for end in _ends(values)]
    across = scale_of(xs, x.log, x.whole)
    up = scale_of([*ys, 0] if any(each.style == "bars" for each in series) else ys, y.log, y.whole)

    def column(values: ArrayLike) -> np.ndarray:
        return (Chart.left + across.share(values) * (Chart.right - Chart.left)).round(1)

    def row(values: ArrayLike) -> np.ndarray:
        return (Chart.bottom - up.share(values) * (Chart.bottom - Chart.top)).round(1)

    return Chart(
        title,
        note,
        x.label + (", log scale" if across.log else ""),
        y.label + (", log scale" if up.log else ""),
        [(float(column(tick)), tick_label(tick)) for tick in across.ticks],
        [(float(row(tick)), tick_label(tick)) for tick in up.ticks],
        [
            Mark(each.name, _path(each.style, column(along), row(heights)), each.style, each.colour)
            for each, (along, heights) in zip(series, points, strict=True)
            if len(heights)
        ],
        None if rule is None else float(column(rule)),
    )


def _finite(series: Series) -> tuple[np.ndarray, np.ndarray]:
    x, y = np.asarray(series.x, float), np.asarray(series.y, float)
    if series.style == "bars":
        return x, y
    kept = np.isfinite(x) & np.isfinite(y)
    return x[kept], y[kept]


def _ends(values: np.ndarray) -> list[float]:
    return [values.min(), values.max()] if len(values) else []


def _path(style: str, x: np.ndarray, y: np.ndarray) -> str:
    """Points that would cover each other are drawn once, so a path's length is bounded by the plot's area."""
    if style == "bars":
        bars = zip(x, x[1:], y, strict=False)
        return "".join(
            f"M{left:g} {Chart.bottom}V{top:g}H{right:g}V{Chart.bottom}Z" for left, right, top in bars
        )
    spacing = _DOT_SPACING if style == "dots" else 0.5
    cells = x // spacing * (Chart.height / spacing + 1) + y // spacing
    kept = np.sort(np.unique(cells, return_index=True)[1])
    places = [f"{x[index]:g} {y[index]:g}" for index in kept]
    if style == "dots" or len(places) == 1:
        return "".join(f"M{place}h0" for place in places)
    return "M" + "L".join(places)
