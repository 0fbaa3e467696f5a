"""Tells a fault of the machine from a fault of the file, which alone may be stored as a reject."""

import errno
import re

import numpy as np

_SHORT = re.compile(
    r"out of memory|insufficient memory|not enough memory|(?:unable to|cannot|failed to) allocate|bad_alloc"
    r"|allocation (?:error|failed)|error -4 while",
    re.IGNORECASE,
)
# A progressive JPEG keeps all of its coefficients, and JPEG 2000 four bytes for each sample.
_WORKING_BYTES_A_PIXEL = 32
_WORKING_BYTES = 2**23


def raise_if_machines_fault(error: BaseException | None) -> None:
    """Libraries wrap the cause in errors of their own, or keep only its words."""
    while error is not None:
        if isinstance(error, ImportError):
            raise error
        is_short = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
        if is_short or _SHORT.search(str(error)):
            raise MemoryError from None
        error = error.__cause__ or error.__context__


def require_room(pixels: int) -> None:
    """Call it when a codec has failed. Many say "broken data stream" when they were refused memory.

    The block is never written to, so asking for it costs nothing.
    """
    np.empty(_WORKING_BYTES + _WORKING_BYTES_A_PIXEL * pixels, np.uint8)
