"""What raycap knows about a metric before it loads anything: what it scores, and what it needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from raycap.metrics.scorer import Scorer
from raycap.pretrained import Source

if TYPE_CHECKING:
    from raycap.models.devices import Device


@dataclass(frozen=True)
class Supplies:
    """All that a metric may be loaded from."""

    sources: Mapping[str, Source] = field(default_factory=dict)
    """By field of `MetricModels`."""
    open_layer: int | None = None
    concept_names: Sequence[str] = ()
    device: "Device | None" = None
    findings: Sequence[str] = ()
    """The names of those labels that are findings."""


@dataclass(frozen=True, kw_only=True)
class Metric:
    name: str
    task: str = "captions"
    per_image: Callable[[Sequence[Any], Sequence[Any]], np.ndarray] | None = None
    """Set on a metric that every job reports. It gives NaN for an image that does not count."""
    manual: bool = False
    """Whether its gold is the table of manual concepts."""
    official: bool = True
    """Whether `raycap score` reports it by default, if it has `per_image`."""


@dataclass(frozen=True, kw_only=True)
class Computed(Metric):
    """A caption metric with a scorer of its own."""

    load: Callable[["Computed", Supplies], Scorer]
    models: tuple[str, ...] = ()
    """The fields of `MetricModels` that name its models, with its main one first."""
    model_hint: str = "a model"
    """What to ask for, where its model has no default."""
    stand_in: str | None = None
    """For an official metric, the name under which any other model scores."""
    needs_images: bool = False
    needs_references: bool = False
    """Whether a body of captions must weigh the words."""
    needs_concept_names: bool = False
    needs_findings: bool = False
    code: str | None = None
    """For the user's own function, its `module:Name`."""


@dataclass(frozen=True, kw_only=True)
class Figure(Metric):
    """A further row of another metric's output, such as BERTScore's recall."""

    of: Computed
    row: int


@dataclass(frozen=True, kw_only=True)
class Pooled(Metric):
    """A caption metric of a whole split, which no single caption has."""

    shares: Callable[[Sequence[str], Sequence[str]], np.ndarray]
    """Gives a number for each image, whose mean is the score."""
    for_one: str
    """The metric that scores one caption in its place."""


@dataclass(frozen=True, kw_only=True)
class OfLabels(Metric):
    """A concept metric of a whole split. A job reports these where the labels have names, or on request."""

    task: str = "concepts"
    shares: Callable[[Any, Sequence[Any]], np.ndarray]
    """Gives a number for each image, whose mean is the score."""
    ranks: bool = False
    """Whether it takes each label's scores, and not each image's chosen labels."""


@dataclass(frozen=True, kw_only=True)
class Gain(Metric):
    """A caption's score against its own image, less its mean score against the others."""

    of: str


@dataclass(frozen=True, kw_only=True)
class Mean(Metric):
    parts: tuple[str, ...]
