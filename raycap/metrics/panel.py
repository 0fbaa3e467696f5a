"""Any caption metrics behind one interface, for scoring, rewards and consensus."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from raycap.errors import InputError, RaycapError
from raycap.metrics.controls.others import Others, other_images, steps_among
from raycap.metrics.metric import Figure, Mean, Supplies
from raycap.metrics.overlap import Overlap
from raycap.metrics.registry import (
    METRICS,
    computed_for,
    gains_in,
    measures_of,
    needs_images,
    pooled_in,
)
from raycap.metrics.scorer import Scorer
from raycap.pretrained import Source

if TYPE_CHECKING:
    from raycap.models.devices import Device


def with_means(names: Sequence[str], measured: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    def scores(name: str) -> np.ndarray:
        if isinstance(metric := METRICS.get(name), Mean):
            return np.mean([scores(part) for part in metric.parts], axis=0)
        return measured[name]

    return {name: scores(name) for name in names}


class Panel:
    def __init__(self, names: Sequence[str], scorers: Mapping[str, Scorer]) -> None:
        self.names, self.scorers = list(names), scorers
        self.with_images = [key for key in scorers if needs_images([key])]
        self.gains, self.pooled = gains_in(names), pooled_in(names)
        self.places = {
            name: (each.of.name, each.row) if isinstance(each := METRICS.get(name), Figure) else (name, 0)
            for name in measures_of(names)
            if not pooled_in([name])
        }
        """Each metric's scorer, and its row of that scorer's output."""

    def __call__(
        self, captions: Sequence[str], references: Sequence[str], pixels: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """A score for each pair, by metric. `pixels` is uint8 (N, H, W, 3). A blank caption scores 0."""
        measured = self._measure(self.places, captions, references, pixels)
        measured |= {each.name: each.shares(captions, references) for each in self.pooled}
        return self._named(measured, self._against_others(captions, references, pixels))

    def _measure(
        self,
        names: Iterable[str],
        captions: Sequence[str],
        references: Sequence[str],
        pixels: np.ndarray | None,
    ) -> dict[str, np.ndarray]:
        places = {name: self.places[name] for name in names}
        empty = np.array([not (own or true) for own, true in zip(captions, references, strict=True)], bool)
        written = [row for row, caption in enumerate(captions) if caption.strip()]
        rows = {
            key: list(range(len(captions))) if self.scorers[key].scores_blanks else written
            for key, _ in places.values()
        }
        figures = {}
        for key in rows:
            if not (own := [captions[row] for row in rows[key]]):
                continue
            if key not in self.with_images:
                figures[key] = self.scorers[key].score(own, [references[row] for row in rows[key]])
            elif pixels is None:
                raise InputError(f"{key} needs the images.")
            else:
                figures[key] = self.scorers[key].match(own, pixels[rows[key]])
        measured = {}
        for name, (key, figure) in places.items():
            measured[name] = empty * self.scorers[key].both_empty
            if key in figures:
                measured[name][rows[key]] = _finite(name, figures[key][figure])
        return measured

    def _against_others(
        self, captions: Sequence[str], references: Sequence[str] | None, pixels: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """For the metrics whose gain is wanted, each caption's mean score against the other images."""
        found = {}
        for name in measures_of(each.name for each in self.gains):
            if isinstance(scorer := self.scorers[self.places[name][0]], Overlap):
                found[name] = self.others.mean(scorer, captions, references)
                continue
            own = references or [""] * len(captions)
            if pixels is not None and needs_images([name]):
                sides = ((own, each) for each in other_images(pixels))
                scores = [self._measure([name], captions, *side) for side in sides]
            else:
                texts = (self.others.after(own, steps) for steps in steps_among(len(self.others.ring)))
                scores = [self._measure([name], captions, each, None) for each in texts]
            found[name] = np.mean([each[name] for each in scores], axis=0)
        return found

    def _named(
        self, measured: dict[str, np.ndarray], others: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        ahead = {name: measured[name] - each for name, each in others.items()}
        gains = {each.name: with_means([each.of], ahead)[each.of] for each in self.gains}
        return with_means(self.names, measured | gains)

    def table(self, captions: Sequence[str], references: Sequence[str]) -> dict[str, np.ndarray]:
        """Every caption's score against every reference, by metric. Neither side is empty, or has a blank."""
        figures = {key: scorer.table(captions, references) for key, scorer in self.scorers.items()}
        return self._named(
            {name: _finite(name, figures[key][figure]) for name, (key, figure) in self.places.items()},
            {name: each[:, None] for name, each in self._against_others(captions, None, None).items()},
        )

    @property
    def image_size(self) -> int | None:
        """The side to decode images to, or None if no metric reads them."""
        return self.scorers[min(self.with_images)].size if self.with_images else None

    def weigh_by(self, references: Sequence[str]) -> None:
        """Take from these captions the IDF of BERTScore and CIDEr-D, and the others that a gain is over."""
        self.others = Others(references if self.gains else ())
        for scorer in self.scorers.values():
            scorer.weigh_by(references)


def _finite(name: str, scores: np.ndarray) -> np.ndarray:
    if not np.isfinite(scores).all():
        raise RaycapError(f"The model of {name} gave a score that is not a number.")
    return scores


@dataclass(frozen=True)
class PanelRecipe:
    """All that a worker needs to make a `Panel`. Metrics with no model need no device, and no torch."""

    names: Sequence[str]
    sources: Mapping[str, Source] = field(default_factory=dict)
    """By field of `MetricModels`."""
    open_layer: int | None = None
    references: Sequence[str] = ()
    concept_names: Sequence[str] = ()
    findings: Sequence[str] = ()

    def __call__(self, device: "Device | None" = None) -> Panel:
        supplies = Supplies(self.sources, self.open_layer, self.concept_names, device, self.findings)
        panel = Panel(self.names, {each.name: each.load(each, supplies) for each in computed_for(self.names)})
        panel.weigh_by(self.references)
        return panel
