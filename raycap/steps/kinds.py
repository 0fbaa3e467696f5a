"""Every kind of step that a job file can use: the classes in this package that declare a `kind`."""

from importlib import import_module
from pkgutil import walk_packages
from typing import Any

import raycap.steps
from raycap.steps.core.contract import Step
from raycap.steps.scoring.score import Score

KINDS: dict[str, type[Step]] = {
    step.kind: step
    for module in walk_packages(raycap.steps.__path__, "raycap.steps.")
    if module.name != __name__
    for step in vars(import_module(module.name)).values()
    if isinstance(step, type) and issubclass(step, Step) and "kind" in vars(step) and step is not Score
}


def scoring_step(predictions: str, **settings: Any) -> Step:
    """A job gets one for each step that predicts, without naming it."""
    return Score(use=Score.kind, predictions=predictions, **settings)
