"""Finds the class of a step: one in this package that declares a `kind`, or one of the user's."""

import re
from importlib import import_module
from pkgutil import walk_packages
from typing import Any, get_args

import raycap.steps
from raycap.errors import InputError, suggest
from raycap.plugins.loading import load
from raycap.plugins.names import reference_of, registered
from raycap.steps.core.contract import Product, Step
from raycap.steps.core.probabilities import Probabilities
from raycap.steps.images.textures import Textures
from raycap.steps.scoring.score import Score

KINDS: dict[str, type[Step]] = {
    step.kind: step
    for module in walk_packages(raycap.steps.__path__, "raycap.steps.")
    if module.name != __name__
    for step in vars(import_module(module.name)).values()
    if isinstance(step, type)
    and issubclass(step, Step)
    and "kind" in vars(step)
    and step not in (Score, Probabilities, Textures)
}


def find_kind(use: str) -> tuple[type[Step], str]:
    """The class that a job's `use` names, and its full name. A class of the user's is imported here."""
    if use in KINDS:
        return KINDS[use], use
    if (reference := reference_of("steps", use)) is None:
        own = "A step of your own is named as module:Name, such as lab.steps:Crop."
        hint = own if set(use) & set(".:/") else suggest(use, [*KINDS, *registered("steps")])
        raise InputError(f"there is no step kind '{use}'. {hint}")
    step = load(reference)
    if not (isinstance(step, type) and issubclass(step, Step)):
        raise InputError(f"{reference} is not a step. Make it a subclass of raycap.steps.core.RowStep.")
    bases = [
        each for each in step.__mro__ if issubclass(each, Step) and each.__module__.startswith("raycap.")
    ]
    own_names = {name for each in bases for name in (*vars(each), *each.__class_vars__)}
    if taken := sorted(step.model_fields.keys() & own_names):
        raise InputError(
            f"{reference} has a field '{taken[0]}', and raycap uses that name itself. Rename it."
        )
    if getattr(step, "yields", None) not in set(get_args(Product)) - {"metrics", "probabilities", "textures"}:
        raise InputError(f'{reference} must say what it gives, as with `yields = "captions"`.')
    if not re.fullmatch(r"[a-z0-9_]+", step.kind):
        raise InputError(f"The kind of {reference} names folders, so it takes only a-z, 0-9 and _.")
    return step, reference


def textures_step(pixels: str) -> Step:
    """A job that learns from images gets one, without naming it."""
    return Textures(use=Textures.kind, images=pixels)


def scoring_step(predictions: str, **settings: Any) -> Step:
    """A job gets one for each step that predicts, without naming it."""
    return Score(use=Score.kind, predictions=predictions, **settings)
