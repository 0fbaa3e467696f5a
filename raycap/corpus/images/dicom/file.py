"""A DICOM file's pictures, as a viewer would first show them.

pydicom's errors, warnings and log lines quote the values that they are about, and in a damaged file those
may be a patient's. So none of them is passed on.
"""

import logging
import warnings
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from io import BytesIO
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
from pydicom import Dataset, dcmread, uid
from pydicom.filereader import read_dataset
from pydicom.pixels import apply_color_lut, get_decoder

from raycap.corpus.images import basics, signatures
from raycap.corpus.images.basics import Unreadable, Unsupported, as_bytes
from raycap.corpus.images.blame import raise_if_machines_fault, require_room
from raycap.corpus.images.dicom import bits, codecs, frames, greys
from raycap.corpus.images.stacks import Layout
from raycap.corpus.images.windows import Windows
from raycap.corpus.patients.identifiers import key_of, spelled

P = ParamSpec("P")
T = TypeVar("T")

_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_RETIRED_COLOURS = ("HSV", "ARGB", "CMYK", "YBR_PARTIAL_420", "YBR_PARTIAL_422")
_PLAIN_SYNTAXES = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
_DAMAGED = "damaged DICOM file"


def _is_files_fault(record: logging.LogRecord) -> bool:
    """pydicom logs what a codec raises, and then raises a RuntimeError that has lost it."""
    raise_if_machines_fault(record.exc_info[1] if record.exc_info else None)
    return True


logging.getLogger("pydicom").propagate = False
logging.getLogger("pydicom.pixels.decoders.base").addFilter(_is_files_fault)


class Patient(NamedTuple):
    """Only to be compared, and never shown. Either may be blank."""

    id: str
    name: str


def _discreet(function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        warnings.filterwarnings("ignore", module=r"pydicom|raycap\.corpus\.images\.dicom")
        try:
            return function(*arguments, **options)
        except Unreadable:
            raise
        except Exception as error:  # pydicom and its decoders raise many types.
            raise_if_machines_fault(error)
        raise Unreadable(_DAMAGED)

    return call


class Dicom:
    """Its slices are its frames, numbered as they are stored. `layout` says where each lies."""

    @_discreet
    def __init__(self, content: bytes) -> None:
        _require_small_inflated(content)
        self._data = data = dcmread(BytesIO(content), force=True)
        if "TransferSyntaxUID" not in data.file_meta:
            data.file_meta.TransferSyntaxUID = _PLAIN_SYNTAXES[data.original_encoding]
        if not any(name in data for name in _PIXELS):
            if signatures.holds_no_pixels(content):
                raise Unreadable("a DICOM object with no pixels, such as a report")
            raise Unreadable(
                f"{_DAMAGED}: it ends before its pixels"
                if "Rows" in data
                else "a DICOM file with no pixels, such as a report or one cut short"
            )
        basics.require_few_pixels(data.Columns, data.Rows)
        if data.SamplesPerPixel not in (1, 3) or data.PhotometricInterpretation in _RETIRED_COLOURS:
            raise Unsupported("DICOM colours other than grey, a palette, RGB or full-range YBR")
        self.slices = max(1, int(data.get("NumberOfFrames") or 1))
        self.is_plain_slice = self.slices == 1 and "ImagePositionPatient" in data

    @_discreet
    def picture(self, frame: int, windows: Windows | None = None) -> np.ndarray:
        """8-bit grey or RGB."""
        data = self._data
        values, depth = _stored(data, frame)
        if data.PhotometricInterpretation == "PALETTE COLOR":
            if data.get("PixelPresentation") in ("MIXED", "COLOR"):
                raise Unsupported("a DICOM palette that supplements grey levels")
            colours = apply_color_lut(values, data)[..., :3]
            # Some scanners put 8-bit colours into 16-bit entries.
            return as_bytes(colours / (65535 if colours.max() > 255 else 255))
        if values.ndim == 3:
            return as_bytes(values / np.float32(2**depth - 1))
        return greys.greys(data, frame, values, depth, windows)

    @_discreet
    def has_unusual_greys(self) -> bool:
        return greys.is_unusual(self._data, self.slices // 2)

    @_discreet
    def has_unusual_bits(self, frame: int) -> bool:
        """Whether the frame's values are others than pydicom gives."""
        data = self._data
        return bits.are_unusual(data) and not np.array_equal(
            _stored(data, frame)[0], _decoded(data, frame)[0]
        )

    @_discreet
    def patient(self) -> Patient:
        key, name = (spelled(str(self._data.get(each) or "")) for each in ("PatientID", "PatientName"))
        return Patient(key and key_of(key), " ".join(name.replace("^", " ").split()))

    @_discreet
    def layout(self) -> Layout:
        return frames.layout(self._data, self.slices)

    @_discreet
    def proportions(self, frame: int) -> tuple[int, int]:
        """Its width and height in square pixels."""
        data = self._data
        return basics.in_square_pixels(data.Columns, data.Rows, frames.pixel_shape(data, frame))


def _require_small_inflated(content: bytes) -> None:
    """pydicom inflates a deflated file whole, however large it grows."""
    file = BytesIO(content)
    file.seek(signatures.PREAMBLE if signatures.has_preamble(content) else 0)
    meta = read_dataset(file, False, True, stop_when=lambda tag, vr, length: tag.group != 2)
    if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        inflater, total = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while not inflater.eof and (block := file.read(2**14)):
            if (total := total + len(inflater.decompress(block))) > basics.MAX_BYTES:
                raise Unreadable(f"more than {basics.MAX_BYTES:,} bytes")


def _stored(data: Dataset, frame: int) -> tuple[np.ndarray, int]:
    """The frame's values, with colour as RGB, and how many bits they have."""
    if not bits.are_unusual(data):
        return _decoded(data, frame)
    cells, depth = _decoded(data, frame, correct_unused_bits=False)
    return bits.stored_values(cells, data), depth


def _decoded(data: Dataset, frame: int, **options: Any) -> tuple[np.ndarray, int]:
    try:
        decoder = get_decoder(data.file_meta.TransferSyntaxUID)
    except NotImplementedError:
        raise Unsupported("a DICOM compression such as video or JPEG XL") from None
    if data.BitsAllocated not in (1, 8, 16, 32, 64):
        raise Unsupported("DICOM pixels that are packed into other than 1, 8, 16, 32 or 64 bits")
    for plugin in codecs.plugins_for(data):
        with suppress(RuntimeError):
            values, about = decoder.as_array(data, index=frame, decoding_plugin=plugin, **options)
            return values, int(about.get("bits_stored") or 32)
    require_room(data.Rows * data.Columns)
    raise Unreadable(_DAMAGED)
