"""Reads whose image a DICOM file is, from as little of its start as tells.

DICOM files inside Parquet must be read whole. So their headers are used only where raycap makes the splits
and no column names the patients.
"""

import logging
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from io import BytesIO
from typing import Any, NamedTuple, TypeVar

from raycap.corpus.columnar.arrays import batches
from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.corpus import head_of
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.signatures import PREAMBLE, has_preamble, is_dicom
from raycap.corpus.patients.identifiers import Kind, digests_of, named_in
from raycap.corpus.tables.labels import DICOM_ENDINGS, IMAGE_ENDINGS
from raycap.files import is_local

OTHER_ENDINGS = tuple(ending for ending in IMAGE_ENDINGS if ending not in DICOM_ENDINGS)
_SYNTAX, _NAME, _PATIENT, _BIRTH, _STUDY = 0x00020010, 0x00100010, 0x00100020, 0x00100030, 0x0020000D
_ACCESSION = 0x00080050
_READ = frozenset((_SYNTAX, _ACCESSION, _NAME, _PATIENT, _BIRTH, _STUDY))
_DEFLATED, _BIG_ENDIAN = "1.2.840.10008.1.2.1.99", "1.2.840.10008.1.2.2"
LENGTHS = (2**12, 2**15, 2**18, 2**21, 2**24)
_REQUESTS = 16

T = TypeVar("T")
Head = Callable[[int], bytes]
"""Gives so many of a file's first bytes."""


class Header(NamedTuple):
    patient: str = ""
    name: str = ""
    study: str = ""
    accession: str = ""

    def identifiers(self) -> list[tuple[Kind, str]]:
        return [("header", self.patient), ("name", self.name), ("study_uid", self.study)]


def header_in(head: Head) -> Header:
    """A file that is damaged, or no DICOM, tells nothing."""
    found = Header()
    for length in LENGTHS:
        if not is_dicom(start := head(length)):
            break
        found, is_whole = _parsed(start, length)
        if is_whole:
            break
    return found


def headers_of(fs: Any, rows: Iterable[Sequence[ImageFile]]) -> Iterator[Header]:
    """For each image or study, that of its first file that has one."""
    found = from_headers(fs, rows, lambda head: header if any(header := header_in(head)) else None)
    return (header or Header() for header in found)


def from_headers(
    fs: Any, rows: Iterable[Sequence[ImageFile]], read: Callable[[Head], T | None]
) -> Iterator[T | None]:
    """For each image or study, what `read` finds in the first of its files in which it finds anything."""

    def first(files: Sequence[ImageFile]) -> T | None:
        for file in files:
            if not file.shown(fs).lower().endswith(OTHER_ENDINGS):
                with suppress(Unreadable):
                    if (found := read(partial(head_of, fs, file))) is not None:
                        return found
        return None

    with ThreadPoolExecutor(_REQUESTS) as pool:
        each: Any = map if is_local(fs) else pool.map
        for batch in batches(rows):
            yield from each(first, batch)


def patient_of(path: str, header: Header) -> str:
    """The digests of a new image that comes with no table."""
    return digests_of([*header.identifiers(), ("folder", named_in(path))])


def silence_pydicom() -> None:
    """Its warnings, log lines and errors quote the values that they are about."""
    logging.getLogger("pydicom").propagate = False
    warnings.filterwarnings("ignore", module="pydicom")


def _parsed(start: bytes, length: int) -> tuple[Header, bool]:
    """And whether more bytes would tell no more."""
    from pydicom.filereader import data_element_generator

    silence_pydicom()
    file, values, is_past = BytesIO(start), dict[int, str](), False

    def read(file: BytesIO, is_little: bool, last: int) -> bool:
        """Whether it got past the tag `last`."""
        at, stops = file.tell(), list[int]()
        is_implicit = not ((form := file.read(6)[4:]).isalpha() and form.isupper())
        file.seek(at)

        def is_beyond(tag: int, *more: Any) -> bool:
            stops.extend([tag] * (tag > last))
            return bool(stops)

        for each in data_element_generator(file, is_implicit, is_little, is_beyond):
            if each.tag in _READ and isinstance(each.value, bytes):
                values[each.tag] = each.value.decode(errors="backslashreplace").strip("\0 ^")
        return bool(stops)

    is_cut = len(start) >= length
    try:
        file.seek(PREAMBLE if has_preamble(start) else 0)
        if start[file.tell() :].startswith(b"\x02\0"):
            read(file, True, 0x0002FFFF)
        if values.get(_SYNTAX) == _DEFLATED:
            file = BytesIO(inflated := zlib.decompressobj(-zlib.MAX_WBITS).decompress(file.read(), length))
            is_cut |= len(inflated) >= length
        is_big = values.get(_SYNTAX) == _BIG_ENDIAN or (
            start.startswith(b"\0\x08") and not has_preamble(start)
        )
        is_past = read(file, not is_big, _STUDY)
    except MemoryError:
        raise
    except Exception:  # pydicom raises many types.
        pass
    name = values.get(_NAME, "")
    name = f"{name} {values[_BIRTH]}" if name and values.get(_BIRTH) else name
    header = Header(values.get(_PATIENT, ""), name, values.get(_STUDY, ""), values.get(_ACCESSION, ""))
    return header, is_past or not is_cut
