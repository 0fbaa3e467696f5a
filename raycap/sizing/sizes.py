"""What a step's estimate needs to know of the job."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from raycap.corpus.corpus import Corpus
from raycap.pretrained import Source

TOKENS_IN_A_WORD = 1.6


class Unknown(Exception):
    """A model is missing, or is the user's own."""


@dataclass(frozen=True)
class Sizes:
    corpus: Corpus
    shard_size: int
    models: Mapping[str, Mapping[str, Source]]
    """By the names of the step and of the setting."""
    images: Mapping[str, int]
    """How many each step has yet to be applied to."""

    def model(self, step: str, setting: str = "model") -> Source:
        if setting not in self.models.get(step, ()):
            raise Unknown
        return self.models[step][setting]

    @cached_property
    def caption_tokens(self) -> int:
        """Of a long caption, since the pass with the longest ones sets the peak."""
        train = self.corpus.splits.get("train")
        words = [len(text.split()) for text in ((train and train.captions) or {}).values()]
        return round(TOKENS_IN_A_WORD * np.quantile(words or [0], 0.95)) + 1

    @cached_property
    def concepts(self) -> int:
        train = self.corpus.splits.get("train")
        return len({concept for row in ((train and train.concepts) or {}).values() for concept in row})
