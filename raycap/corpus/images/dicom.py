"""A DICOM file's picture, as a viewer would first show it.

pydicom's errors, warnings and log lines quote the values that they are about, and in a damaged file those
may be a patient's. So none of them is passed on.
"""

import logging
import warnings
import zlib
from io import BytesIO
from typing import Any

import numpy as np
from pydicom import Dataset, dcmread, uid
from pydicom.filereader import read_dataset
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi, get_decoder

from raycap.corpus.images import basics, dicom_codecs
from raycap.corpus.images.basics import DICOM_HEAD, Unreadable

_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")

logging.getLogger("pydicom").propagate = False


def picture(content: bytes) -> np.ndarray:
    """8-bit grey or RGB. Of several frames the middle one, because a run's first is often blank."""
    warnings.filterwarnings("ignore", module=r"pydicom|raycap\.corpus\.dicom")
    try:
        _require_small_inflated(content)
        data = dcmread(BytesIO(content))
        if not any(name in data for name in _PIXELS):
            raise Unreadable("a DICOM file with no pixels, such as a report or one cut short")
        basics.require_few_pixels(data.Columns, data.Rows)
        if data.SamplesPerPixel not in (1, 3):
            raise Unreadable("a DICOM image that is neither grey nor RGB")
        frame = max(1, int(data.get("NumberOfFrames") or 1)) // 2
        return _shown(data, frame, *_stored(data, frame))
    except (Unreadable, ImportError):
        raise
    except Exception:  # pydicom and its decoders raise many types.
        pass
    raise Unreadable("damaged DICOM file")


def _require_small_inflated(content: bytes) -> None:
    """pydicom inflates a deflated file whole, however large it grows."""
    file = BytesIO(content)
    file.seek(DICOM_HEAD)
    meta = read_dataset(file, False, True, stop_when=lambda tag, vr, length: tag.group != 2)
    if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        inflater, total = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while not inflater.eof and (block := file.read(2**14)):
            if (total := total + len(inflater.decompress(block))) > basics.MAX_BYTES:
                raise Unreadable(f"more than {basics.MAX_BYTES:,} bytes")


def _stored(data: Dataset, frame: int) -> tuple[np.ndarray, int]:
    """The frame's values, with colour as RGB, and how many bits they have."""
    syntax = data.file_meta.TransferSyntaxUID
    try:
        decoder = get_decoder(syntax)
    except NotImplementedError:
        raise Unreadable("a DICOM compression that raycap does not read, such as video") from None
    values, about = decoder.as_array(data, index=frame, decoding_plugin=dicom_codecs.plugin_for(syntax))
    return values, int(about.get("bits_stored") or 32)


def _shown(data: Dataset, frame: int, values: np.ndarray, bits: int) -> np.ndarray:
    if data.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(values, data)[..., :3]
        # Some scanners put 8-bit colours into 16-bit entries.
        return _bytes(colours / (65535 if colours.max() > 255 else 255))
    if values.ndim == 3:
        return _bytes(values / np.float32(2**bits - 1))
    levels = apply_modality_lut(values, _for_frame(data, frame, "PixelValueTransformationSequence"))
    grey = _windowed(levels, _for_frame(data, frame, "FrameVOILUTSequence"), data)
    if grey is None and bits == 8 and values.dtype == np.uint8 and np.array_equal(levels, values):
        grey = values
    elif grey is None:
        is_padding = values == data.get("PixelPaddingValue")
        if is_padding.any() and not is_padding.all():
            levels = np.where(is_padding, levels[~is_padding].min(), levels)
        grey = basics.stretched(levels)
    return ~grey if data.PhotometricInterpretation == "MONOCHROME1" else grey


def _for_frame(data: Dataset, frame: int, sequence: str) -> Any:
    """An enhanced file keeps the rescale and the window with each frame, or once for all."""
    own, shared = (data.get(f"{name}FunctionalGroupsSequence") or [] for name in ("PerFrame", "Shared"))
    return next(
        (group.get(sequence)[0] for group in (*own[frame : frame + 1], *shared) if group.get(sequence)), data
    )


def _windowed(levels: np.ndarray, voi: Dataset, data: Dataset) -> np.ndarray | None:
    """By the file's first window (PS3.3 C.11.2.1.2), or else its first table. None if it has neither."""
    centre, width = (_first(voi.get(name)) for name in ("WindowCenter", "WindowWidth"))
    if centre is not None and width is not None and width > 0:
        offset, function = levels.astype(np.float32) - np.float32(centre), voi.get("VOILUTFunction")
        if function == "SIGMOID":
            return _bytes(0.5 + np.tanh(2 * offset / width) / 2)
        if function == "LINEAR_EXACT":
            return _bytes(offset / width + 0.5)
        return _bytes((offset + 0.5) / (width - 1) + 0.5 if width > 1 else offset > -0.5)
    if tables := voi.get("VOILUTSequence"):
        holder = Dataset()
        holder.VOILUTSequence, holder.file_meta = tables, data.file_meta
        return _bytes(
            apply_voi(np.rint(levels).astype(np.int32), holder) / (2 ** tables[0].LUTDescriptor[2] - 1)
        )
    return None


def _first(value: Any) -> float | None:
    return None if value in (None, "") else float(np.ravel(value)[0])


def _bytes(shares: np.ndarray) -> np.ndarray:
    return np.asarray(np.rint(np.clip(shares, 0.0, 1.0) * 255), np.uint8)
