"""Every kind of step that a job file can use: the classes in this package that declare a `kind`."""

from importlib import import_module
from pkgutil import walk_packages

import raycap.steps
from raycap.steps.core.contract import Step

KINDS: dict[str, type[Step]] = {
    step.kind: step
    for module in walk_packages(raycap.steps.__path__, "raycap.steps.")
    if module.name != __name__
    for step in vars(import_module(module.name)).values()
    # A job gets its scoring steps without naming them.
    if isinstance(step, type) and issubclass(step, Step) and "kind" in vars(step) and step.yields != "metrics"
}
