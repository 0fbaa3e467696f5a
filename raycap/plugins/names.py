"""Tells the names of the user's own code from raycap's. It imports none of that code."""

import re
from functools import cache
from importlib.metadata import entry_points
from typing import Literal

Group = Literal["steps", "metrics", "losses", "backbones"]

_DOTTED = r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*"
REFERENCE = f"{_DOTTED}:{_DOTTED}"
"""`module:Name`."""


def is_reference(name: str) -> bool:
    return re.fullmatch(REFERENCE, name) is not None


@cache
def registered(group: Group) -> dict[str, str]:
    """The short names that installed packages have given their code, under the entry point `raycap.GROUP`."""
    return {each.name: f"{each.module}:{each.attr}" for each in entry_points(group=f"raycap.{group}")}


def reference_of(group: Group, name: str) -> str | None:
    """The `module:Name` that this name is, or stands for."""
    return name if is_reference(name) else registered(group).get(name)
