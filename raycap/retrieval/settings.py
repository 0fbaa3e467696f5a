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
