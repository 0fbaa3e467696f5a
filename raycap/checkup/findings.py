"""What one check found."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from raycap.errors import RaycapError

Status = Literal["ok", "warning", "failed", "skipped"]


@dataclass(frozen=True)
class Finding:
    status: Status
    """`warning` means that jobs run, but slower or with a risk."""
    detail: str
    figures: dict[str, Any] = field(default_factory=dict)


def failure(error: BaseException) -> Finding:
    cause = str(error).strip().partition("\n")[0]
    return Finding("failed", cause if isinstance(error, RaycapError) else f"{type(error).__name__}: {cause}")


def attempted(check: Callable[[], Finding]) -> Finding:
    """A check that raises has failed, and the others still run."""
    try:
        return check()
    except Exception as error:
        return failure(error)
