"""Renders the page. Every value passes through Jinja's escaping, and only the page's own script may run."""

import json
import re
from base64 import b64encode
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from hashlib import sha256
from importlib.resources import files
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

import raycap
from raycap.report.render.charts import Chart, tick_label
from raycap.report.render.corpus import Statistics
from raycap.report.render.curves import Training
from raycap.report.render.evidence import (
    RATES,
    Beside,
    Breakdown,
    OperatingPoints,
    headline_metrics,
    score_in,
)
from raycap.report.render.examples import Gallery, Key, clipped
from raycap.report.render.glossary import label_of, meaning_of
from raycap.report.render.mistakes import Tally, WordMistakes
from raycap.report.render.scores import Board
from raycap.report.render.sweep import Search

# Each may use those before it.
_SCRIPTS = ("parts", "search", "tables", "results", "viewer", "gallery")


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


class Mistakes(NamedTuple):
    """Those of one submitted step, in its concepts or in its words."""

    step: str
    split: str
    images: int
    concepts: dict[str, Tally] | None = None
    words: WordMistakes | None = None

    def leads(self) -> list[list[list[Key]]]:
        """For each kind of mistake, the images of each concept or word."""
        if self.words:
            listed = self.words.swapped, self.words.missed, self.words.added
            tables = [[ids for _, ids in table] for table in listed]
        else:
            tables = list(map(list, zip(*(self.concepts or {}).values(), strict=True)))
        return [[[(self.split, key) for key in ids] for ids in table] for table in tables]


class Setting(NamedTuple):
    path: str
    value: str
    default: str | None
    meaning: str


class Rerun(NamedTuple):
    command: str
    job: str
    is_whole: bool
    """False where the job's text was cut."""
    finished: str | None
    system: str | None
    versions: dict[str, str]
    models: list[tuple[str, str | None]]
    """Each pretrained model, with its revision."""
    own_code: bool
    settings: dict[str, tuple[str, list[Setting]]]
    """By step, its kind and its settings."""


@dataclass(frozen=True)
class Page:
    title: str
    stamp: str
    """A fingerprint of what the page was made from."""
    corpus: str
    synthetic: bool
    shareable: bool
    warnings: list[str]
    rerun: Rerun
    statistics: Statistics
    boards: list[Board]
    search: Search | None
    training: list[Training]
    trained: int
    """How many steps train, of which `training` shows the first."""
    thresholds: list[Chart]
    thresholded: int
    concepts: Mistakes | None
    names: Mapping[str, str]
    taught: Counter[str] | None
    """Each concept's images in train."""
    rankings: Mapping[str, Mapping[str, Any]]
    """Each label's figures in metrics.json, where its scores were ranked."""
    words: Mistakes | None
    gallery: Gallery | None
    rejects: Faults
    failures: list[Faults]
    timings: list[Timing]
    unit: str
    """`image` or `study`."""
    sizes: Mapping[str, Mapping[str, Any]]
    """As in metrics.json."""
    beside: Beside | None
    """Only the page of an evaluation has it."""
    divided: str | None
    """The split that the `breakdowns` are of."""
    breakdowns: list[Breakdown]
    operating_points: OperatingPoints | None

    @property
    def has_patients(self) -> bool:
        return any(size["patients"] for size in self.sizes.values())

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.timings if each.counted)


def render(page: Any, template: str = "page.html") -> bytes:
    scripts = files("raycap.report.render").joinpath("templates/scripts")
    script = "\n".join(scripts.joinpath(f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    digest = b64encode(sha256(script.encode()).digest()).decode()
    text = (
        _templates(page.unit)
        .get_template(template)
        .render(page=page, version=raycap.__version__, script=script, script_digest=digest)
    )
    return text.encode(errors="replace")


@cache
def _templates(unit: str) -> Environment:
    """Kept, because compiling the templates takes longer than filling them."""
    templates = Environment(
        loader=PackageLoader("raycap.report.render"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    words = {"one": unit, "many": _plural(unit)}
    templates.globals |= words | {"rates": RATES, "score_in": score_in, "headline_metrics": headline_metrics}
    templates.filters |= {
        "of_unit": partial(_of_unit, unit),
        "number": _number,
        "signed": lambda value: (
            "\N{EN DASH}" if value is None else f"{value:+.3f}".replace("-", "\N{MINUS SIGN}")
        ),
        "precise": lambda value: _number(None) if value is None else f"{value:#.4g}",
        "count": lambda value, noun: f"{value:,} {noun if value == 1 else _plural(noun)}",
        "metric": label_of,
        "meaning": lambda metric: (text := meaning_of(metric)) and _of_unit(unit, text),
        "duration": _duration,
        "setting": _setting,
        "tick": tick_label,
        "clipped": clipped,
    }
    return templates


def _plural(noun: str) -> str:
    return f"{noun[:-1]}ies" if noun.endswith("study") else f"{noun}s"


def _of_unit(unit: str, text: str) -> str:
    """One of raycap's own sentences about images, as it reads where they are studies."""
    if unit == "image":
        return text
    return re.sub(
        r"\bimages\b",
        "studies",
        re.sub(r"\b(a)n image\b|\bimage\b(?!-)", lambda met: f"{met[1] or ''} study".lstrip(), text),
    )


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
