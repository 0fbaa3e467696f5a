"""Tells a picture of the patient from the other objects of a DICOM study, by a file's first bytes.

The elements are picked out by their tags, which is quick enough for every file of a listing.
"""

import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, get_args

from raycap.corpus.images.signatures import PREAMBLE, class_of, has_preamble, is_dicom

Purpose = Literal["pictures", "reformats", "raw images", "localizers", "screen captures", "masks and maps"]
PURPOSES: tuple[Purpose, ...] = get_args(Purpose)
"""A study is shown by the first of these that it has."""
START = 4096
"""How many of a file's bytes are looked at."""

_IMAGE_TYPE, _MODALITY, _CONVERSION, _INTENT, _DESCRIPTION = 0x0008, 0x0060, 0x0064, 0x0068, 0x103E
_ELEMENT = re.compile(
    rb"\x08\0(?P<little>[\x08\x60\x64\x68]\0|\x3e\x10)(?:CS|LO|UN\0\0)?(?P<short>.)\0(?:\0\0)?"
    rb"|\0\x08(?P<big>\0[\x08\x60\x64\x68]|\x10\x3e)(?:CS|LO)\0(?P<long>.)",
    re.DOTALL,
)
_POSITION = re.compile(rb"\x20\0\x32\0|\0\x20\0\x32")
_DEFLATED = b"1.2.840.10008.1.2.1.99"
_STORAGE = rb"1\.2\.840\.10008\.5\.1\.4\.1\.1\."
_MAP_CLASS = re.compile(_STORAGE + rb"(?:66\.[478]|481\.2|30)")
_RAW_CLASS = re.compile(_STORAGE + rb"1\.[123]\.1")
_CAPTURE_CLASS = re.compile(_STORAGE + rb"7(?:\.[1-4])?")
_FEW = 5
_IN_SLICES = ("CT", "MR", "PT")
# What the makers call them. A radiograph may well be called a scout film, and a CT a skeletal survey.
_LOCALIZERS = {
    "CT": re.compile(
        r"LOCALI[SZ]ER|SCOUT|TOPOGRAM|SCANOGRAM|SURVIEW|SMART ?PREP|MONITORING\b|\b(?:TRACKER|LOCATOR)\b"
    ),
    "MR": re.compile(r"LOCALI[SZ]ER|SCOUT|\b(?:SURVEY|LOC|3-PL|CALIBRATION|REF ?SCAN)\b"),
}
_RENDERING = re.compile(r"\b(?:MIP|MINIP|VRT?)\b")
_PAGE = re.compile(
    r"SCREEN ?(?:SAVE|SHOT|CAPTURE)|DOSE ?(?:REPORT|INFO|RECORD|SHEET|SUMMARY)|(?:PATIENT|EXAM) PROTOCOL"
    r"|EXAM SUMMARY|SOM\d+ PROT\b"
)


def purpose_of(start: bytes) -> Purpose:
    """Whatever is not known to be something else is a picture."""
    if not is_dicom(start := start[:START]):
        return "pictures"
    sop_class, start = class_of(start), _inflated(start)
    values = _values(start)
    types, modality = values.get(_IMAGE_TYPE, "").split("\\"), values.get(_MODALITY, "")
    words = " ".join([*types, values.get(_DESCRIPTION, "")]).replace("_", " ")
    if _MAP_CLASS.fullmatch(sop_class) or modality in ("SEG", "RTDOSE"):
        return "masks and maps"
    if _PAGE.search(words) or modality == "DOC" or values.get(_CONVERSION) == "SD":
        return "screen captures"
    if "LOCALIZER" in types or (modality in _LOCALIZERS and _LOCALIZERS[modality].search(words)):
        return "localizers"
    if _RAW_CLASS.fullmatch(sop_class) or values.get(_INTENT) == "FOR PROCESSING":
        return "raw images"
    # Most radiographs are DERIVED, since every detector's image is processed.
    is_secondary = types[:2] == ["DERIVED", "SECONDARY"]
    is_unplaced = _CAPTURE_CLASS.fullmatch(sop_class) and not _POSITION.search(start)
    if is_unplaced and types[0] != "ORIGINAL" and (is_secondary or modality in (*_IN_SLICES, "OT", "SC")):
        return "screen captures"
    is_rendered = types[0] == "DERIVED" and _RENDERING.search(words)
    return "reformats" if (is_secondary or is_rendered) and modality in _IN_SLICES else "pictures"


def wanted(purposes: Sequence[Purpose]) -> list[int]:
    """The places of those files of a study that may stand for it."""
    kept = {min(purposes, key=PURPOSES.index, default="pictures")}
    # Some archives keep only the reformats, and the few originals beside them show little.
    if purposes.count("reformats") > _FEW * purposes.count("pictures"):
        kept.add("reformats")
    return [place for place, purpose in enumerate(purposes) if purpose in kept]


def _values(start: bytes) -> dict[int, str]:
    """By their numbers in group 8. An element comes before any namesake in a sequence."""
    values: dict[int, str] = {}
    for each in _ELEMENT.finditer(start):
        number = int.from_bytes(each["big"] or each["little"][::-1])
        value = start[each.end() : each.end() + (each["short"] or each["long"])[0]]
        values.setdefault(number, value.decode("latin-1").strip("\0 ").upper())
    return values


def _inflated(start: bytes) -> bytes:
    if has_preamble(start) and _DEFLATED in start:
        # The first element holds the length of the rest of its group, which is not deflated.
        body = PREAMBLE + 12 + int.from_bytes(start[PREAMBLE + 8 : PREAMBLE + 12], "little")
        with suppress(zlib.error):
            return zlib.decompressobj(-zlib.MAX_WBITS).decompress(start[body:], START)
    return start
