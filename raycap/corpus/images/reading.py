"""`raycap.read_image`."""

from typing import Any

import numpy as np

from raycap.corpus.images import basics
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import upright
from raycap.corpus.images.windows import windows_from
from raycap.errors import InputError
from raycap.files import Place, locate, reading


def read_image(path: Place, *, window: Any = None) -> np.ndarray:
    """The uint8 array that raycap sees in a file, before any resizing: (H, W) if grey, and else (H, W, 3).

    Of a volume or a multi-frame file it is the middle slice. `window` is as in the step `decode`.
    """
    windows, (fs, inner) = windows_from(window), locate(path)
    try:
        with reading(str(path)), fs.open(inner, "rb") as file:
            if fs.size(inner) > basics.MAX_BYTES:
                raise Unreadable(f"more than {basics.MAX_BYTES:,} bytes")
            content = file.read()
        return np.array(upright(content, windows))
    except Unreadable as reason:
        raise InputError(f"Cannot read {path}: {reason}.") from None
