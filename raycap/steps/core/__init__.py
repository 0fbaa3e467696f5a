"""What every step is built on. A step of the user's own needs only the names that this package exports."""

from pydantic import Field

from raycap.settings import SPEED_ONLY
from raycap.steps.core.contract import File, Input, Model, Step
from raycap.steps.core.row_step import (
    Batch,
    Captions,
    Concepts,
    Embeddings,
    Neighbours,
    Pixels,
    RowStep,
    Scores,
    Worker,
)

__all__ = [
    "SPEED_ONLY",
    "Batch",
    "Captions",
    "Concepts",
    "Embeddings",
    "Field",
    "File",
    "Input",
    "Model",
    "Neighbours",
    "Pixels",
    "RowStep",
    "Scores",
    "Step",
    "Worker",
]
