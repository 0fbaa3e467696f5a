"""How a sequence is decoded. Each setting means what its namesake in transformers' `generate` means."""

import zlib
from typing import Self

from pydantic import Field, model_validator

from raycap.settings import Settings


def key_of(image: str) -> int:
    """What seeds the samples of the image with this ID."""
    return zlib.crc32(image.encode())


class Decoding(Settings):
    beams: int = Field(3, ge=1, le=64)
    """How many beams the search keeps. 1 is greedy decoding."""
    min_tokens: int = Field(0, ge=0)
    """The fewest tokens to write before the text may end."""
    max_tokens: int = Field(80, ge=1, le=1024)
    """The most tokens to write."""
    length_penalty: float = 1.0
    """Beam search divides a text's log-probability by its length to this power. Higher favours longer
    texts."""
    early_stopping: bool = False
    """End an image's beam search once `beams` texts have ended, though an open beam might still do better."""
    repetition_penalty: float = Field(1.0, gt=0)
    """Above 1, a token that has been written already becomes less likely."""
    no_repeat_ngram: int = Field(0, ge=0)
    """No run of this many tokens is written twice. 0 is no limit."""
    candidates: int = Field(1, ge=1, le=64)
    """How many texts to keep for each image. The first is the one that is submitted."""
    sample: bool = False
    """Draw tokens at random, in place of beam search."""
    temperature: float = Field(1.0, gt=0)
    """In sampling, above 1 makes unlikely tokens likelier, and below 1 rarer."""
    top_k: int = Field(0, ge=0)
    """In sampling, draw only from this many of the likeliest tokens. 0 is no limit."""
    top_p: float = Field(1.0, gt=0, le=1)
    """In sampling, draw only from the likeliest tokens that add up to this probability."""
    seed: int = Field(0, ge=0)
    """Seeds the samples, together with each image's ID."""
    groups: int = Field(1, ge=1)
    """Above 1, the beams form this many groups, which are pushed to differ: diverse beam search."""
    diversity: float = Field(1.0, ge=0)
    """In diverse beam search, what a group pays for each earlier beam that took the same token."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.min_tokens > self.max_tokens:
            raise ValueError("min_tokens is above max_tokens")
        if not self.sample and self.candidates > self.beams:
            raise ValueError(f"{self.candidates} candidates need as many beams, or `sample: true`")
        if self.groups > 1 and (self.sample or self.beams % self.groups):
            raise ValueError("groups must divide beams, and does not go with `sample`")
        return self

    @property
    def sequences(self) -> int:
        """How many are decoded side by side for each prompt."""
        return self.candidates if self.sample else self.beams
