"""Brings a worker's failure back to the driver in its own words."""

from raycap.engine.ray_internals import ERROR_CAUSES
from raycap.errors import RaycapError

_LINKS = (*ERROR_CAUSES, "__cause__")
# What wrong code or wrong data raises, as against a lost peer, a network or a device.
_LASTING = (ArithmeticError, AssertionError, AttributeError, LookupError, NameError, TypeError, ValueError)


class Cancelled(Exception):
    """Another step failed, or the user interrupted the job."""


def explain(error: BaseException, what: str) -> RaycapError:
    """The `RaycapError` inside Ray's wrappers, or one that gives the innermost cause."""
    causes = _causes(error)
    for each in causes:
        # Ray's wrapper of a task's error inherits from that error's class, and holds it as `cause`.
        if isinstance(each, RaycapError) and not hasattr(each, "cause"):
            return each
    # Ray Data puts an empty marker beneath an error of its driver.
    cause = next((each for each in reversed(causes) if type(each).__name__ != "SystemException"), error)
    first_line = str(cause).strip().partition("\n")[0]
    if isinstance(cause, MemoryError) or "DefaultCPUAllocator" in first_line:
        return RaycapError(
            f"{what} ran out of memory. Give it more, or lower its batch size. With very many labels, "
            "raise the step's `min_count`. --dry-run estimates what each step needs."
        )
    return RaycapError(f"{what} failed with {type(cause).__name__}: {first_line}")


def would_recur(error: BaseException) -> bool:
    """Whether the same work on the same data would only raise it again."""
    return isinstance(_causes(error)[-1], _LASTING)


def _causes(error: BaseException) -> list[BaseException]:
    """From the error itself inward."""
    found = [error]
    for current in found:
        linked = [getattr(current, name, None) for name in _LINKS]
        for each in (*linked, *getattr(current, "worker_failures", {}).values()):
            if isinstance(each, BaseException) and not any(each is known for known in found):
                found.append(each)
    return found
