"""Reads a zip's members in place, by their offsets. Nothing is unpacked, so no name becomes a path.

Members must be stored or deflated, with no password. A zip inside a zip is not opened, and a member such as
`../x` is passed over.
"""

import posixpath
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.blame import raise_if_machines_fault
from raycap.errors import InputError
from raycap.files import fetch, name_of
from raycap.storage_retries import patiently

MAX_MEMBER_BYTES = 2**28
_HEADER = struct.Struct("<4s22xHH")
# Room for a member's name and extra fields, so that one request nearly always gets all of it.
_ROOM = 512
_DAMAGED = "damaged zip member"


class Member(NamedTuple):
    offset: int
    name: str
    packed: int
    is_deflated: bool
    crc: int


def members_of(fs: Any, path: str) -> Iterator[tuple[Member, int]]:
    """Each file in the zip, with its unpacked size."""
    shown = name_of(fs, path)

    def directory() -> list[zipfile.ZipInfo]:
        with fs.open(path, "rb") as file, zipfile.ZipFile(file) as archive:
            return archive.infolist()

    try:
        entries = patiently(f"read {shown}", directory)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise InputError(f"{shown} is not a whole zip file: {error}. Was its download cut short?") from error
    while entries:
        entry = entries.pop()
        if (name := entry.filename.replace("\\", "/")).endswith("/"):
            continue
        if entry.flag_bits & 1:
            raise InputError(f"{shown} needs a password. Unpack it, or zip it again without one.")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(f"{shown} is compressed by another method than Deflate. Unpack it first.")
        name, is_deflated = posixpath.normpath(name).lstrip("/"), entry.compress_type == zipfile.ZIP_DEFLATED
        yield Member(entry.header_offset, name, entry.compress_size, is_deflated, entry.CRC), entry.file_size


def read_member(fs: Any, path: str, member: Member, size: int) -> bytes:
    if max(size, member.packed) > MAX_MEMBER_BYTES:
        raise Unreadable(f"a zip member of more than {MAX_MEMBER_BYTES:,} bytes")
    content = _unpacked(fs, path, member, member.packed, size + 1)
    if len(content) != size or zlib.crc32(content) != member.crc:
        raise Unreadable(_DAMAGED)
    return content


def member_head(fs: Any, path: str, member: Member, length: int) -> bytes:
    return _unpacked(fs, path, member, min(member.packed, length + 1024), length)


def _unpacked(fs: Any, path: str, member: Member, packed: int, most: int) -> bytes:
    """At most `most` bytes, whatever size the zip claims."""
    if member.offset < 0:
        raise Unreadable(_DAMAGED)
    block = fetch(fs, path, member.offset, member.offset + _ROOM + packed)
    try:
        signature, *lengths = _HEADER.unpack_from(block)
        if signature != b"PK\x03\x04":
            raise Unreadable(_DAMAGED)
        start = _HEADER.size + sum(lengths)
        if start > _ROOM:
            block = fetch(fs, path, member.offset, member.offset + start + packed)
        stream = memoryview(block)[start : start + packed]
        if member.is_deflated:
            return zlib.decompressobj(-zlib.MAX_WBITS).decompress(stream, most)
        return bytes(stream[:most])
    except (struct.error, zlib.error) as error:
        raise_if_machines_fault(error)
        raise Unreadable(_DAMAGED) from None
