"""Typed settings of the captioning methods."""

from typing import Literal

from pydantic import Field

from raycap.settings import Settings

DEFAULT_MODEL = "Salesforce/instructblip-flan-t5-xl"
DEFAULT_PROMPT = "Write the caption of this radiology image."

Recipe = Literal["aueb", "ds4dh", "lora", "bridge", "full"]


class Lora(Settings):
    rank: int = Field(16, ge=1)
    alpha: float = Field(32.0, gt=0)
    dropout: float = Field(0.05, ge=0, lt=1)


class QFormer(Settings):
    """The shape of a new Q-Former."""

    queries: int = Field(8, ge=1)
    layers: int = Field(2, ge=1)
    heads: int = Field(4, ge=1)
    head_width: int = Field(64, ge=1)
    dropout: float = Field(0.1, ge=0, lt=1)
