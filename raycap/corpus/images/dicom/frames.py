"""What a DICOM header says of each frame: where it lies in the patient, and what shape its pixels have."""

from contextlib import suppress
from typing import Any

import numpy as np
from pydicom import Dataset

from raycap.corpus.images.stacks import Layout, Position

# Each with the group in which an enhanced file has it.
_TURNS = (
    ("FrameContentSequence", "TemporalPositionIndex"),
    ("", "TemporalPositionIdentifier"),
    ("MRDiffusionSequence", "DiffusionBValue"),
    ("MREchoSequence", "EffectiveEchoTime"),
    ("", "EchoNumbers"),
    ("", "InstanceNumber"),
)
# All give the height of a pixel first, and then its width.
_SPACINGS = ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "PixelAspectRatio")
_UNSAID = (AttributeError, IndexError, TypeError, ValueError)


def for_frame(data: Dataset, frame: int, sequence: str) -> Any:
    """An enhanced file keeps such things as the window with each frame, or once for all."""
    own, shared = (data.get(f"{name}FunctionalGroupsSequence") or [] for name in ("PerFrame", "Shared"))
    groups = [own[frame], *shared] if frame < len(own) else shared
    return next((group.get(sequence)[0] for group in groups if group.get(sequence)), data)


def layout(data: Dataset, frames: int) -> Layout:
    """Radiographs may share a series, but have no place in the patient. Nor have the frames of a film."""
    if frames == 1 or len(data.get("PerFrameFunctionalGroupsSequence") or ()) == frames:
        with suppress(*_UNSAID):
            return [_position(data, frame) for frame in range(frames)]
    return frames


def pixel_shape(data: Dataset, frame: int) -> tuple[float, float]:
    """A pixel's width and height, in any unit."""
    measures = for_frame(data, frame, "PixelMeasuresSequence")
    for holder, name in [(measures, "PixelSpacing"), *((data, name) for name in _SPACINGS)]:
        with suppress(*_UNSAID):
            height, width = map(float, holder.get(name))
            if min(height, width) > 0:
                return width, height
    return 1, 1


def _position(data: Dataset, frame: int) -> Position:
    plane = for_frame(data, frame, "PlaneOrientationSequence").ImageOrientationPatient
    corner = for_frame(data, frame, "PlanePositionSequence").ImagePositionPatient
    normal = np.cross(*np.array(plane, float).reshape(2, 3))
    axis = int(np.abs(normal).argmax())
    if not np.isfinite(height := float(np.array(corner, float) @ normal * np.sign(normal[axis]))):
        raise ValueError("It is no place.")
    turn = tuple(_number(for_frame(data, frame, group) if group else data, name) for group, name in _TURNS)
    series, instance = (str(data.get(f"{name}InstanceUID")) for name in ("Series", "SOP"))
    return Position((series, axis), height, turn, (instance, frame))


def _number(holder: Dataset, name: str) -> float:
    with suppress(*_UNSAID):
        return float(holder.get(name) or 0)
    return 0
