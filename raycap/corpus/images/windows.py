"""CT windows: which Hounsfield units become the 256 grey levels."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from raycap.corpus.images.basics import as_bytes
from raycap.errors import InputError
from raycap.settings import Settings

Name = Literal["brain", "subdural", "stroke", "lung", "mediastinum", "soft_tissue", "liver", "bone"]


class Window(Settings):
    level: float
    """The value that becomes middle grey, in Hounsfield units."""
    width: float = Field(gt=0)
    """How many units lie between black and white."""


NAMED: dict[Name, Window] = {
    "brain": Window(level=40, width=80),
    "subdural": Window(level=75, width=215),
    "stroke": Window(level=40, width=40),
    "lung": Window(level=-600, width=1500),
    "mediastinum": Window(level=50, width=350),
    "soft_tissue": Window(level=40, width=400),
    "liver": Window(level=30, width=150),
    "bone": Window(level=400, width=1800),
}
_FORMS = f"give one window or three, each as {{level: L, width: W}} or by its name: {', '.join(NAMED)}"


def _understood(given: Any) -> Any:
    """Refuses in one sentence, where a union would list each form that the value is not."""
    several = isinstance(given, list | tuple)
    try:
        windows = tuple(
            each if isinstance(each, str) and each in NAMED else Window.model_validate(each)
            for each in (given if several else [given])
        )
    except ValidationError:
        raise ValueError(_FORMS) from None
    if len(windows) not in (1, 3):
        raise ValueError(_FORMS)
    return windows if len(windows) == 3 else windows[0]


Windows = Annotated[
    Name | Window | tuple[Name | Window, Name | Window, Name | Window], BeforeValidator(_understood)
]
"""One window for a grey image, or three for its red, green and blue."""


def windows_from(given: Any) -> Windows | None:
    """For a value that does not come through a job."""
    try:
        return None if given is None else TypeAdapter(Windows).validate_python(given)
    except ValidationError:
        raise InputError(f"{given!r:.60} is no window: {_FORMS}.") from None


def windowed(units: np.ndarray, windows: Windows) -> np.ndarray:
    """(H, W) for one window, and (H, W, 3) for three."""
    chosen: Sequence[Name | Window] = windows if isinstance(windows, tuple) else [windows]
    each = [window if isinstance(window, Window) else NAMED[window] for window in chosen]
    channels = [exactly(units, window.level, window.width) for window in each]
    return np.dstack(channels) if len(channels) > 1 else channels[0]


def exactly(values: np.ndarray, level: float, width: float) -> np.ndarray:
    return as_bytes((values.astype(np.float64) - level) / width + 0.5)
