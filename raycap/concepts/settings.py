"""Typed settings of the concept methods."""

from typing import Self

from pydantic import Field, model_validator

from raycap.settings import Settings


class Augment(Settings):
    """The chance of each change to a training image."""

    rotate: float = Field(0.0, ge=0, le=1)
    degrees: float = Field(15.0, ge=0, le=180)
    crop: float = Field(0.0, ge=0, le=1)
    flip: float = Field(0.0, ge=0, le=1)
    light: float = Field(0.0, ge=0, le=1)
    contrast: float = Field(0.0, ge=0, le=1)
    sharpen: float = Field(0.0, ge=0, le=1)


class SequenceShape(Settings):
    """The sequence tagger's decoder. The defaults are DS4DH's."""

    width: int = Field(16, ge=1)
    feed_forward: int = Field(16, ge=1)
    layers: int = Field(2, ge=1)
    heads: int = Field(1, ge=1)
    dropout: float = Field(0.1, ge=0, lt=1)
    positions: int = Field(32, ge=10, le=1024)

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError("width must be a multiple of heads")
        return self


class SequenceLoss(Settings):
    """Plain cross-entropy by default."""

    focal: float = Field(0.0, ge=0)
    """The focal loss's gamma."""
    smoothing: float = Field(0.0, ge=0, lt=1)
    mask_below: int = Field(0, ge=0, le=9)
    """A sequence with fewer concepts is taken to have some missing."""
