"""Typed settings of the concept methods."""

from typing import Self

from pydantic import Field, model_validator

from raycap.settings import Settings


class Augment(Settings):
    """The chance of each change to a training image."""

    rotate: float = Field(0.0, ge=0, le=1)
    """The chance that an image is rotated."""
    degrees: float = Field(15.0, ge=0, le=180)
    """The largest rotation, either way."""
    crop: float = Field(0.0, ge=0, le=1)
    """The chance that an image is cropped, to no less than 70% of its side."""
    flip: float = Field(0.0, ge=0, le=1)
    """The chance that an image is mirrored, which swaps left and right."""
    light: float = Field(0.0, ge=0, le=1)
    """The chance that an image is made up to 30% brighter or darker."""
    contrast: float = Field(0.0, ge=0, le=1)
    """The chance that an image's contrast changes by up to 30%."""
    sharpen: float = Field(0.0, ge=0, le=1)
    """The chance that an image is sharpened or blurred."""


class Focus(Settings):
    """How the losses `focal` and `asymmetric` turn away from what is learnt already."""

    focal: float = Field(2.0, ge=0)
    """The focal loss's gamma."""
    present: float = Field(0.0, ge=0)
    """The asymmetric loss's gamma for a concept that the image has."""
    absent: float = Field(4.0, ge=0)
    """Its gamma for a concept that the image lacks."""
    margin: float = Field(0.05, ge=0, lt=1)
    """In the asymmetric loss, an absent concept with a probability below this costs nothing."""


class SequenceShape(Settings):
    """The sequence tagger's decoder. The defaults are DS4DH's."""

    width: int = Field(16, ge=1)
    """The decoder's hidden size."""
    feed_forward: int = Field(16, ge=1)
    """The size of each feed-forward layer."""
    layers: int = Field(2, ge=1)
    """The number of transformer layers."""
    heads: int = Field(1, ge=1)
    """The number of attention heads."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """The dropout rate."""
    positions: int = Field(32, ge=10, le=1024)
    """How many positions the decoder has, which limits the concepts of an image."""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError("width must be a multiple of heads")
        return self


class SequenceLoss(Settings):
    """Plain cross-entropy by default."""

    focal: float = Field(0.0, ge=0)
    """The focal loss's gamma. 0 turns it off."""
    smoothing: float = Field(0.0, ge=0, lt=1)
    """The amount of label smoothing."""
    mask_below: int = Field(0, ge=0, le=9)
    """A list with fewer concepts than this is taken to have some missing, and does not teach the model to
    stop."""
