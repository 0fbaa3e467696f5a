"""Reads one DICOM header of every image, from as little of each file as holds it."""

from collections.abc import Mapping
from functools import partial
from io import BytesIO
from typing import Any

from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.corpus import Split, in_stored_order
from raycap.corpus.extra.tables import plain
from raycap.corpus.images.signatures import is_dicom
from raycap.corpus.layouts.parquet_images import forget_groups
from raycap.corpus.patients.headers import LENGTHS, Head, from_headers, silence_pydicom

_NO_TEXT = ("SQ", "UN", "OB", "OD", "OF", "OL", "OV", "OW", "NONE")


def tag_named(name: str) -> int | None:
    """The tag with this keyword. `Sex` and `Age` also stand for `PatientSex` and `PatientAge`."""
    from pydicom.datadict import DicomDictionary

    tags = {
        keyword.lower(): tag
        for tag, (form, _, _, _, keyword) in DicomDictionary.items()
        if keyword and not form.startswith(_NO_TEXT)
    }
    name = plain(name)
    return tags.get(f"patient{name}" if name in ("sex", "age") else name)


def header_values(
    fs: Any, split: Split, tag: int, originals: Mapping[ImageFile, ImageFile]
) -> dict[str, str]:
    """A study has its first image's value, and an ID whose files lack the header is left out.

    `originals` has the DICOM file beside each exported picture.
    """
    ids = in_stored_order(split.files, split.ids)
    rows = ([originals.get(file, file) for file in split.images_of(key)] for key in ids)
    values = zip(ids, from_headers(fs, rows, partial(header_value, tag)), strict=True)
    found = {key: value for key, value in values if value is not None}
    forget_groups()
    return found


def header_value(tag: int, head: Head) -> str | None:
    """None for a file that lacks it, is damaged, or is no DICOM."""
    for length in LENGTHS:
        if not is_dicom(start := head(length)):
            break
        value, is_past = _parsed(start, tag)
        if is_past or len(start) < length:
            return value
    return None


def _parsed(start: bytes, tag: int) -> tuple[str | None, bool]:
    """And whether these bytes reach past the tag, so that its value is whole."""
    from pydicom.filereader import read_partial
    from pydicom.multival import MultiValue

    silence_pydicom()
    beyond: list[int] = []

    def is_beyond(met: int, *more: Any) -> bool:
        beyond.extend([met] * (met > tag))
        return met > tag

    try:
        found = read_partial(BytesIO(start), is_beyond, force=True)
        if (element := found.get(tag, found.file_meta.get(tag))) is None:
            return None, bool(beyond)
        value = element.value
    except MemoryError:
        raise
    except Exception:  # pydicom raises many types.
        return None, False
    parts = value if isinstance(value, MultiValue | list) else [] if value is None else [value]
    return "\\".join(str(part).strip() for part in parts), bool(beyond)
