"""Typed settings of the concept methods."""

from pydantic import Field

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
