"""The default explanation: boxes and heat maps from the trained models themselves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from raycap.captions.captioner import Captioner
from raycap.concepts.taggers.cnn import CnnTagger
from raycap.explain.cam import activations
from raycap.explain.heat import region_of
from raycap.explain.qformer import attributions, with_lead_in
from raycap.explain.regions import Box, Region
from raycap.explain.terms import Term, other_words


class View(NamedTuple):
    """What a model reads of a batch, and where each original image lies in that."""

    inputs: Tensor
    frames: Sequence[Box]


@dataclass
class ConceptExplainer:
    model: CnnTagger
    vocabulary: Sequence[str]
    sure_from: float

    def __post_init__(self) -> None:
        self.columns = {cui: column for column, cui in enumerate(self.vocabulary)}

    def __call__(self, view: View, terms: Sequence[Sequence[Term]]) -> list[dict[Term, Region]]:
        """The regions of the terms that are among the tagger's concepts."""
        known = [{term: self.columns[term.cui] for term in row if term.cui in self.columns} for row in terms]
        found = activations(self.model, view.inputs, [list(row.values()) for row in known])
        return [
            {
                term: region_of(term, each.heat(), frame, "cam", each.probability, self.sure_from)
                for term, each in zip(row, own, strict=True)
            }
            for row, own, frame in zip(known, found, view.frames, strict=True)
        ]


class WordExplainer:
    def __init__(self, model: Captioner, words: int, sure_from: float) -> None:
        # The tower runs once, and not for each hidden window.
        self.tower, model.tower = model.tower, None
        self.model, self.words, self.sure_from = model, words, sure_from

    def __call__(
        self,
        view: View,
        prompts: Sequence[str],
        captions: Sequence[str],
        terms: Sequence[Sequence[Term]],
        placed: Sequence[dict[Term, Region]],
    ) -> list[dict[Term, Region]]:
        """The regions of the caption's terms that have none yet, and of its most visual other words."""
        wanted = [[term for term in row if term not in done] for row, done in zip(terms, placed, strict=True)]
        others = [other_words(*pair) if self.words else [] for pair in zip(captions, terms, strict=True)]
        rows = [row for row, own in enumerate(wanted) if others[row] or any(term.span for term in own)]
        regions: list[dict[Term, Region]] = [{} for _ in captions]
        if not rows:
            return regions
        tokens = view.inputs[rows] if self.tower is None else self.tower(view.inputs[rows])
        found = attributions(
            self.model, tokens, [prompts[row] for row in rows], [captions[row] for row in rows]
        )
        for row, attribution in zip(rows, found, strict=True):
            maps: dict[Term, tuple[np.ndarray, float]] = {
                term: attribution.of(with_lead_in(captions[row], term.span))
                for term in wanted[row]
                if term.span
            }
            loose = {word: attribution.of(word.span) for word in others[row] if word.span}
            sure = sorted(
                (word for word in loose if loose[word][1] >= self.sure_from), key=lambda word: -loose[word][1]
            )
            for term, (heat, confidence) in (
                maps | {word: loose[word] for word in sure[: self.words]}
            ).items():
                regions[row][term] = region_of(
                    term, heat, view.frames[row], "qformer", confidence, self.sure_from
                )
        return regions
