"""Failures whose message is meant for the user, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class RaycapError(Exception):
    """The work failed. The command exits with status 1."""


class InputError(RaycapError):
    """A job, file or argument is wrong. The command exits with status 2."""


def suggest(name: object, valid: Iterable[str]) -> str:
    """Point from a wrong name to the nearest valid one, or else list them."""
    names = sorted(valid)
    nearest = get_close_matches(str(name).lower(), names, n=1, cutoff=0.5)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Valid names: {', '.join(names) or 'none'}."


def sample(names: Iterable[str], most: int = 5) -> str:
    """The first few names, for a message."""
    listed = list(names)
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
