"""Typed settings of the retrieval methods."""

from typing import Literal

from pydantic import Field

from raycap.settings import Settings


class Indexing(Settings):
    kind: Literal["exact", "ivf", "hnsw"] = "exact"
    """`exact` compares with every image. `ivf` and `hnsw` are approximate, and are built once and stored."""
    cells: int | None = Field(None, ge=1)
    """IVF's lists. By default, four times the square root of the images."""
    links: int = Field(32, ge=4, le=256)
    """HNSW's edges for each image."""
    effort: int = Field(64, ge=1, le=2048)
    """The lists that IVF probes, or the candidates that HNSW keeps."""


class Ridge(Settings):
    sharpness: float = Field(2.0, gt=0, le=50)
    """The kernel of two images is exp(sharpness * (cosine - 1)). A higher one heeds only closer images."""
    penalty: float = Field(1.0, ge=1e-3)
    """The ridge. A higher one pulls every prediction toward the training images' mean."""
    landmarks: int = Field(4096, ge=1, le=16384)
    """With more training images than this, the regression is approximate, through this many of them."""
