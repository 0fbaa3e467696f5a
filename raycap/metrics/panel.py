"""Any caption metrics behind one interface, for scoring, rewards and consensus."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from raycap.errors import InputError, RaycapError
from raycap.metrics.catalogue import LIGHT, MEANS, MEASURES, measures_of, scorers_of
from raycap.metrics.concept_names import NameFinder
from raycap.metrics.overlap import Overlap
from raycap.metrics.rouge import Rouge1, RougeL
from raycap.metrics.scorer import Scorer
from raycap.models.pretrained import Source

if TYPE_CHECKING:
    from raycap.models.devices import Device


def with_means(names: Sequence[str], measured: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    def scores(name: str) -> np.ndarray:
        return np.mean([scores(part) for part in MEANS[name]], axis=0) if name in MEANS else measured[name]

    return {name: scores(name) for name in names}


class Panel:
    def __init__(self, names: Sequence[str], scorers: Mapping[str, Any]) -> None:
        self.names, self.scorers = list(names), scorers

    def __call__(
        self, captions: Sequence[str], references: Sequence[str], pixels: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """A score for each pair, by metric. `pixels` is uint8 (N, H, W, 3). A blank caption scores 0."""
        empty = np.array([not (own or true) for own, true in zip(captions, references, strict=True)], bool)
        rows = [row for row, caption in enumerate(captions) if caption.strip()]
        own, true = [captions[row] for row in rows], [references[row] for row in rows]
        figures = {}
        for key, scorer in self.scorers.items() if rows else ():
            if not key.startswith("similarity"):
                figures[key] = scorer.score(own, true)
            elif pixels is None:
                raise InputError(f"{key} needs the images.")
            else:
                figures[key] = scorer.match(own, pixels[rows])
        measured = {}
        for name in measures_of(self.names):
            key, figure = MEASURES[name]
            measured[name] = empty * self.scorers[key].both_empty
            if rows:
                measured[name][rows] = _finite(name, figures[key][figure])
        return with_means(self.names, measured)

    def table(self, captions: Sequence[str], references: Sequence[str]) -> dict[str, np.ndarray]:
        """Every caption's score against every reference, by metric. Neither side is empty, or has a blank."""
        figures = {key: scorer.table(captions, references) for key, scorer in self.scorers.items()}
        places = {name: MEASURES[name] for name in measures_of(self.names)}
        return with_means(
            self.names, {name: _finite(name, figures[key][figure]) for name, (key, figure) in places.items()}
        )

    @property
    def image_size(self) -> int | None:
        """The side to decode images to, or None if no metric reads them."""
        keys = [key for key in ("similarity", "similarity_custom") if key in self.scorers]
        return self.scorers[keys[0]].size if keys else None

    def weigh_by(self, references: Sequence[str]) -> None:
        """Take BERTScore's IDF from these captions."""
        for key, scorer in self.scorers.items():
            if key.startswith("bertscore"):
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
        panel = Panel(self.names, {key: self._scorer(key, device) for key in scorers_of(self.names)})
        panel.weigh_by(self.references)
        return panel

    def _scorer(self, key: str, device: "Device | None") -> Scorer:
        if key == "name_f1":
            return Overlap(NameFinder(self.concept_names))
        if key in LIGHT:
            return Rouge1() if key == "rouge1" else RougeL()
        from raycap.metrics.model_based.loaders import load_scorer
        from raycap.models.devices import Device

        return load_scorer(key, self.sources, self.open_layer, device or Device.choose(gpu=False))
