"""A NIfTI volume's slices, turned as a radiologist's viewer shows them.

Without a window, the header's `cal_min` and `cal_max` set the grey levels. Without those, 8-bit values stay,
and others are scaled from the slice's darkest to its brightest.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from gzip import GzipFile
from io import BytesIO
from typing import Any

import nibabel
import numpy as np
from nibabel.affines import voxel_sizes
from nibabel.arrayproxy import ArrayProxy

from raycap.corpus.images import basics
from raycap.corpus.images.basics import Unreadable, Unsupported
from raycap.corpus.images.blame import raise_if_machines_fault
from raycap.corpus.images.signatures import HEAD, is_gzip, nifti_version
from raycap.corpus.images.windows import Windows, exactly, windowed

# Slices at least this much thicker than their pixels are taken as they were acquired.
_THICK = 1.5
_AXIAL = 2

# It prints whatever it mends in a header.
logging.getLogger("nibabel.global").disabled = True


@contextmanager
def _damage_named() -> Iterator[None]:
    try:
        yield
    except Unreadable:
        raise
    except Exception as error:  # nibabel and gzip raise many types.
        raise_if_machines_fault(error)
        raise Unreadable("damaged NIfTI file") from None


class Nifti:
    """Of a time series, the first volume. Only the slices that are asked for are held in memory."""

    def __init__(self, content: bytes) -> None:
        with _damage_named():
            self._image = image = _loaded(content)
            shape = np.array((*image.shape, 1, 1)[:3])
            if image.get_data_dtype().kind not in "iuf":
                raise Unsupported("a NIfTI file in colour or of complex numbers")
            if (
                image.dataobj.offset + math.prod(map(int, shape)) * image.dataobj.dtype.itemsize
                > basics.MAX_BYTES
            ):
                raise Unreadable(f"more than {basics.MAX_BYTES:,} bytes")
            # For each stored axis, the patient's axis (right, front, head) and whether it runs against that.
            turns = nibabel.io_orientation(image.affine).astype(int)
            self._axes, self._signs = turns[:, 0].tolist(), turns[:, 1].tolist()
            steps = np.where(shape == 1, np.inf, voxel_sizes(image.affine))
            is_thick = steps.max() >= _THICK * np.median(steps)
            self._across = int(steps.argmax()) if is_thick else self._axes.index(_AXIAL)
            self.slices = int(shape[self._across])
            if shape.min() < 1:
                raise ValueError("It has no voxels.")
            basics.require_few_pixels(*map(int, np.delete(shape, self._across)))

    def picture(self, number: int, windows: Windows | None = None) -> np.ndarray:
        """Slices are counted as a DICOM series' are: towards the patient's left, back or head."""
        with _damage_named():
            values, header = self._plane(number), self._image.header
            if windows:
                return windowed(values, windows)
            if (low := float(header["cal_min"])) < (high := float(header["cal_max"])):
                return exactly(values, (low + high) / 2, high - low)
            return np.ascontiguousarray(values) if values.dtype == np.uint8 else basics.stretched(values)

    def layout(self) -> int:
        """It is a stack by itself."""
        return self.slices

    def proportions(self, number: int) -> tuple[int, int]:
        """A slice's width and height in square pixels."""
        shape, steps = (*self._image.shape, 1, 1), voxel_sizes(self._image.affine).tolist()
        across, down = sorted((axis for axis in range(3) if axis != self._across), key=self._axes.__getitem__)
        return basics.in_square_pixels(shape[across], shape[down], (steps[across], steps[down]))

    def patient(self) -> None:
        """It names none."""

    def _plane(self, number: int) -> np.ndarray:
        across, dimensions = self._across, len(self._image.shape)
        is_reversed = (self._signs[across] > 0) != (self._axes[across] == _AXIAL)
        where: list[Any] = [slice(None)] * 3 + [0] * 4
        where[across] = self.slices - 1 - number if is_reversed else number
        values = np.asarray(self._image.dataobj[tuple(where[:dimensions])])
        first, second = (axis for axis in range(3) if axis != across)
        # The head or the front goes to the top, and the patient's right or front to the left.
        values = values[:: -self._signs[first], :: -self._signs[second]]
        return values.T if self._axes[first] < self._axes[second] else values


def _loaded(content: bytes) -> Any:
    file: Any = GzipFile(fileobj=BytesIO(content)) if is_gzip(content) else BytesIO(content)
    if not (version := nifti_version(file.read(HEAD))):
        raise Unsupported("a gzip file that holds no NIfTI volume")
    kind: Any = nibabel.Nifti1Image if version == 1 else nibabel.Nifti2Image
    file.seek(0)
    # The header's extensions are of any size, and of no use here.
    header = kind.header_class(file.read(kind.header_class.sizeof_hdr))
    return kind(ArrayProxy(file, header, mmap=False), header.get_best_affine(), header)
