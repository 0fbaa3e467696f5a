"""Renders the page. Every value passes through Jinja's escaping, and the page has no script."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from raycap.report.render.charts import Chart, tick_label
from raycap.report.render.corpus import Statistics
from raycap.report.render.examples import Gallery, clipped
from raycap.report.render.scores import Board
from raycap.report.render.sweep import Search

_METRIC_NAMES = {"f1": "F1", "rouge1": "ROUGE-1", "rouge_l": "ROUGE-L"}


class Timing(NamedTuple):
    step: str
    kind: str
    work: str
    """`fit`, or the splits that were applied together."""
    seconds: float
    images: int | None
    """Those that passed through it in that time, counted once in each epoch."""
    on: str = ""
    note: str = ""
    counted: bool = True
    """False where an earlier step has the same result."""

    @property
    def rate(self) -> float | None:
        # Times are stored to a hundredth of a second.
        return self.images / self.seconds if self.images and self.seconds >= 0.2 else None


class Faults(NamedTuple):
    """Images that could not be read, or that one step failed on."""

    step: str | None
    by_split: dict[str, int]
    reasons: list[tuple[str, int, list[str]]]
    """The commonest, each with its count and some IDs."""

    @property
    def total(self) -> int:
        return sum(self.by_split.values())


@dataclass(frozen=True)
class Page:
    title: str
    version: str
    stamp: str
    """A fingerprint of what the page was made from."""
    corpus: str
    synthetic: bool
    job: str
    statistics: Statistics
    boards: list[Board]
    search: Search | None
    training: list[list[Chart]]
    trained: int
    """How many steps train, of which `training` shows the first."""
    thresholds: list[Chart]
    thresholded: int
    galleries: list[Gallery]
    rejects: Faults
    failures: list[Faults]
    timings: list[Timing]

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.timings if each.counted)


def render(page: Page) -> bytes:
    templates = Environment(
        loader=PackageLoader("raycap.report.render"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "number": _number,
        "signed": lambda value: (
            "\N{EN DASH}" if value is None else f"{value:+.3f}".replace("-", "\N{MINUS SIGN}")
        ),
        "count": lambda value, noun: f"{value:,} {noun}{'' if value == 1 else 's'}",
        "metric": lambda name: _METRIC_NAMES.get(name, name),
        "duration": _duration,
        "setting": _setting,
        "tick": tick_label,
        "clipped": clipped,
    }
    return templates.get_template("page.html").render(page=page).encode(errors="replace")


def _number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "\N{EN DASH}"
    return f"{value:,.{0 if isinstance(value, int) or abs(value) >= 1000 else digits}f}"


def _duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"


def _setting(value: Any) -> str:
    text = (
        f"{value:.4g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)
    )
    return clipped(text, 120)
