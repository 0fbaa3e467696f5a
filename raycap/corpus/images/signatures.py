"""Tells what a file is from its first bytes."""

import re

HEAD = 1024
"""How many bytes are enough."""
PREAMBLE = 132

# With no preamble, a file begins with its first element: one of the first few of group 2 or 8.
_BARE_DICOM = re.compile(
    rb"[\x02\x08]\0[\0-\x60]\0(?:[A-Z]{2}.\0|.\0\0\0)|\0\x08\0[\0-\x60][A-Z]{2}\0.", re.DOTALL
)
_SOP_CLASS = re.compile(rb"(?:\x02\0\x02\0|\x08\0\x16\0|\0\x08\0\x16).{4}([0-9.]+)", re.DOTALL)
_WITHOUT_PIXELS = re.compile(
    rb"""
    1\.2\.840\.10008\.5\.1\.4\.1\.1\.(?:
        (?:88|78|79)\..+                    # structured reports, key objects, measurements
      | (?:9|11|104)\..+                    # waveforms, presentation states, documents
      | 66(?:\.[12356])? | 67 | 4\.2        # raw data, registrations, surfaces, value maps, spectra
      | 481\.(?:[3-9]|1[0-9]|2[0-25])       # radiotherapy's structures, plans and records
      | [89] | 1[01] | 129 | 131            # overlays, curves, tables and displays on their own
      | (?:68|80|90|91|200|201)\..+         # meshes, visual fields, assessments, annotations, protocols
      | 77\.1\.5\.3 | 501\.3                # stereo pairings, threat reports
    )
    | 1\.2\.840\.10008\.5\.1\.4\.(?:3[489]|4[345])\..+  # instructions, layouts, palettes, implants
    | 1\.2\.840\.10008\.1\.3\.10            # a directory
    | 1\.3\.12\.2\.1107\.5\.9\.1            # Siemens' own data
    | 1\.3\.46\.670589\.11\.0\.0\.12\.[124] # Philips' own data
    """,
    re.VERBOSE,
)
# The tags of Rows and of the pixels, in either byte order, or a deflated file, which would hide them.
_SIGNS_OF_PIXELS = re.compile(
    rb"\x28\0\x10\0|\0\x28\0\x10|\xe0\x7f[\x08\x09\x10]\0|\x7f\xe0\0\x10|1\.2\.840\.10008\.1\.2\.1\.99"
)
# The elements Rows and NumberOfFrames, little-endian, with or without their VR.
_ROWS = re.compile(rb"\x28\0\x10\0(?:US\x02\0|\x02\0\0\0)")
_SEVERAL_FRAMES = re.compile(rb"\x28\0\x08\0(?:IS.\0|.\0\0\0)(?!1[ \0])", re.DOTALL)


def has_preamble(head: bytes) -> bool:
    return head[PREAMBLE - 4 : PREAMBLE] == b"DICM"


def is_dicom(head: bytes) -> bool:
    return has_preamble(head) or bool(_BARE_DICOM.match(head))


def class_of(head: bytes) -> bytes:
    named = _SOP_CLASS.search(head[:HEAD]) if is_dicom(head) else None
    return named[1] if named else b""


def is_of_private_class(head: bytes) -> bool:
    """Whether it is a DICOM object that only its maker knows, and only its whole content tells about."""
    name = class_of(head)
    return bool(name) and not name.startswith(b"1.2.840.10008.") and not _WITHOUT_PIXELS.fullmatch(name)


def holds_no_pixels(content: bytes) -> bool:
    """Whether it is a DICOM object such as a report. Of all but a private class, the head will do."""
    if is_of_private_class(content):
        return not _SIGNS_OF_PIXELS.search(content)
    return bool(_WITHOUT_PIXELS.fullmatch(class_of(content)))


def says_one_frame(head: bytes) -> bool:
    """Whether it is DICOM, and goes past the place where a file with more frames would say so."""
    return is_dicom(head) and bool(_ROWS.search(head)) and not _SEVERAL_FRAMES.search(head)


def is_gzip(head: bytes) -> bool:
    return head.startswith(b"\x1f\x8b")


def nifti_version(head: bytes) -> int | None:
    return 1 if head[344:348] == b"n+1\0" else 2 if head[4:8] == b"n+2\0" else None
