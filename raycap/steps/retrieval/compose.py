"""`compose`: a caption joined from the phrases of similar images' captions. It needs no language model.

Kernel ridge regression learns what each word would add to an image's ROUGE-1. The neighbours' first sentences
are cut into phrases, and a beam search joins those of most worth. A phrase is dropped if it has a
measurement, a figure's number, or a pair of words that only one neighbour has. The sentence never names both
left and right.
"""

import json
from collections import Counter
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from raycap.corpus.submissions import FALLBACK_CAPTION
from raycap.errors import InputError
from raycap.retrieval.composing.sentence import compose, worths_in
from raycap.retrieval.neighbours import neighbours_in
from raycap.steps.core.contract import Context, Facts, Input
from raycap.steps.core.stage import Compute, Site, Stage
from raycap.steps.retrieval.pool import readable_pool
from raycap.steps.retrieval.regression import Regression, regression_in
from raycap.store.results import Result

_WORDS = "words.json"


class Compose(Regression):
    kind = "compose"
    yields = "captions"
    learns = "captions"

    neighbours: Annotated[str, Input("neighbours")]
    """The retrieval step whose captions give the phrases. It should find a few hundred."""
    penalty: float = Field(2.0, ge=1e-3)
    """The ridge. A higher one pulls every word's worth toward its mean over the training images."""
    contrast: float = Field(0.1, ge=0, le=1)
    """The share of a word's worth for the average image that is taken off its worth for this one. A higher
    one trades ROUGE-1 for the image gain."""
    words: int = Field(2000, ge=1, le=20_000)
    """How many of the commonest training words have their worth learnt."""
    candidates: int = Field(1, ge=1, le=64)
    """How many captions to keep for each image, best first."""

    def fit_ignores(self) -> tuple[str, ...]:
        return ("neighbours",)

    def fit(self, context: Context) -> Facts:
        captions, pool = readable_pool(self, context, ["train"])
        worths = {key: own for key, text in captions.items() if (own := worths_in(text))}
        if not worths:
            raise InputError(f"{context.node.name}: no training image is readable and has a caption.")
        counts = Counter(word for own in worths.values() for word in own)
        words = sorted(counts, key=lambda word: (-counts[word], str(word)))[: self.words]
        column = {word: index for index, word in enumerate(words)}
        targets = {
            key: {column[word]: worth for word, worth in own.items() if word in column}
            for key, own in worths.items()
        }
        self.regress(context, pool, targets, len(words))
        context.node.fit.write(_WORDS, json.dumps(words).encode())
        return {"images": len(worths), "words": len(words)}

    def stage(self, site: Site) -> Stage:
        inputs = [site.node.input("embeddings"), site.node.input("neighbours")]
        return Stage(inputs, partial(self._load, site.node.fit))

    def _load(self, fit: Result) -> Compute:
        regression = regression_in(fit)
        words = [word if isinstance(word, str) else tuple(word) for word in json.loads(fit.read(_WORDS))]

        def caption(worths: np.ndarray, found: list[str]) -> list[str]:
            captions = [each.caption for each in neighbours_in(found)]
            own = dict(
                zip(words, (worths - self.contrast * regression.usual).clip(min=0).tolist(), strict=True)
            )
            return compose(captions, own, self.candidates) or [FALLBACK_CAPTION]

        return lambda ids, embeddings, neighbours: list(map(caption, regression(embeddings), neighbours))
