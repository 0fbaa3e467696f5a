"""Any caption metrics behind one interface, for scoring, rewards and consensus."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from raycap.errors import InputError, RaycapError
from raycap.metrics.metric import Figure, Mean, Supplies
from raycap.metrics.registry import (
    METRICS,
    computed_for,
    measures_of,
    needs_images,
)
from raycap.metrics.scorer import Scorer
from raycap.models.pretrained import Source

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
        self.places = {
            name: (each.of.name, each.row) if isinstance(each := METRICS.get(name), Figure) else (name, 0)
            for name in measures_of(names)
        }
        """Each metric's scorer, and its row of that scorer's output."""

    def __call__(
        self, captions: Sequence[str], references: Sequence[str], pixels: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """A score for each pair, by metric. `pixels` is uint8 (N, H, W, 3). A blank caption scores 0."""
        empty = np.array([not (own or true) for own, true in zip(captions, references, strict=True)], bool)
        written = [row for row, caption in enumerate(captions) if caption.strip()]
        rows = {
            key: list(range(len(captions))) if each.scores_blanks else written
            for key, each in self.scorers.items()
        }
        figures = {}
        for key, scorer in self.scorers.items():
            if not (own := [captions[row] for row in rows[key]]):
                continue
            if key not in self.with_images:
                figures[key] = scorer.score(own, [references[row] for row in rows[key]])
            elif pixels is None:
                raise InputError(f"{key} needs the images.")
            else:
                figures[key] = scorer.match(own, pixels[rows[key]])
        measured = {}
        for name, (key, figure) in self.places.items():
            measured[name] = empty * self.scorers[key].both_empty
            if key in figures:
                measured[name][rows[key]] = _finite(name, figures[key][figure])
        return with_means(self.names, measured)

    def table(self, captions: Sequence[str], references: Sequence[str]) -> dict[str, np.ndarray]:
        """Every caption's score against every reference, by metric. Neither side is empty, or has a blank."""
        figures = {key: scorer.table(captions, references) for key, scorer in self.scorers.items()}
        return with_means(
            self.names,
            {name: _finite(name, figures[key][figure]) for name, (key, figure) in self.places.items()},
        )

    @property
    def image_size(self) -> int | None:
        """The side to decode images to, or None if no metric reads them."""
        return self.scorers[min(self.with_images)].size if self.with_images else None

    def weigh_by(self, references: Sequence[str]) -> None:
        """Take BERTScore's IDF from these captions."""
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

    def __call__(self, device: "Device | None" = None) -> Panel:
        supplies = Supplies(self.sources, self.open_layer, self.concept_names, device)
        panel = Panel(self.names, {each.name: each.load(each, supplies) for each in computed_for(self.names)})
        panel.weigh_by(self.references)
        return panel
