"""Brings a worker's failure back to the driver in its own words."""

from raycap.engine.ray_internals import ERROR_CAUSES
from raycap.errors import RaycapError

_LINKS = (*ERROR_CAUSES, "__cause__")


def explain(error: BaseException, what: str) -> RaycapError:
    """The `RaycapError` inside Ray's wrappers, or one that gives the innermost cause."""
    innermost, waiting, seen = error, [error], set()
    while waiting:
        current = waiting.pop(0)
        if id(current) in seen:
            continue
        seen.add(id(current))
        # Ray's wrapper of a task's error inherits from that error's class, and holds it as `cause`.
        if isinstance(current, RaycapError) and not hasattr(current, "cause"):
            return current
        linked = [getattr(current, name, None) for name in _LINKS]
        linked += getattr(current, "worker_failures", {}).values()
        waiting += [each for each in linked if isinstance(each, BaseException)]
        innermost = current
    cause = str(innermost).strip().partition("\n")[0]
    return RaycapError(f"{what} failed with {type(innermost).__name__}: {cause}")
