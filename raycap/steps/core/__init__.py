"""What every step is built on. A step of the user's own needs only the names that this package exports."""

from pydantic import Field

from raycap.settings import SPEED_ONLY
from raycap.steps.core.combiner import Combiner
from raycap.steps.core.contract import Context, File, Input, Model, Step
from raycap.steps.core.inference import InferenceStep, worker_device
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
from raycap.steps.core.stage import BatchSize, Outcome, Site, Stage, StagedStep
from raycap.steps.core.training import TrainingStep, train

__all__ = [
    "SPEED_ONLY",
    "Batch",
    "BatchSize",
    "Captions",
    "Combiner",
    "Concepts",
    "Context",
    "Embeddings",
    "Field",
    "File",
    "InferenceStep",
    "Input",
    "Model",
    "Neighbours",
    "Outcome",
    "Pixels",
    "RowStep",
    "Scores",
    "Site",
    "Stage",
    "StagedStep",
    "Step",
    "TrainingStep",
    "Worker",
    "train",
    "worker_device",
]
