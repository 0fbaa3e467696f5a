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
    min_tokens: int = Field(0, ge=0)
    max_tokens: int = Field(80, ge=1, le=1024)
    length_penalty: float = 1.0
    repetition_penalty: float = Field(1.0, gt=0)
    no_repeat_ngram: int = Field(0, ge=0)
    candidates: int = Field(1, ge=1, le=64)
    sample: bool = False
    temperature: float = Field(1.0, gt=0)
    top_k: int = Field(0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    seed: int = Field(0, ge=0)
    groups: int = Field(1, ge=1)
    """Diverse beam search: a group pays `diversity` for each earlier beam that took the same token."""
    diversity: float = Field(1.0, ge=0)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.min_tokens > self.max_tokens:
            raise ValueError("min_tokens is above max_tokens")
        if not self.sample and self.candidates > self.beams:
            raise ValueError(f"{self.candidates} candidates need as many beams, or `sample: true`")
        if self.groups > 1 and (self.sample or self.beams % self.groups):
            raise ValueError("groups must divide beams, and does not go with `sample`")
        return self
