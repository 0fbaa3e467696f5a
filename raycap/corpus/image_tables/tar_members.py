"""Lists a tar file's members. `tarfile` takes ten times as long over each, and shards hold millions."""

import re
from collections.abc import Iterator
from typing import IO

from raycap.errors import InputError

_BLOCK = 512
_MOST_NAME_BYTES = 2**16
_PAX_FIELD = re.compile(rb"(?:^|\n)[0-9]+ (path|linkpath|size)=([^\n]*)")
_FILES, _HARD_LINK, _PAX, _SPARSE = (b"0", b"\0", b"7"), b"1", b"x", b"S"
_GNU_FIELDS = {b"L": b"path", b"K": b"linkpath"}


def members_in(file: IO[bytes], size: int, shown: str) -> Iterator[tuple[str, int, int]]:
    """The name, offset and size of each file. Between two of them, the caller may seek and read."""
    at, extended, seen = 0, dict[bytes, bytes](), dict[bytes, tuple[int, int]]()
    while at < size:
        file.seek(at)
        if not (header := file.read(_BLOCK)).strip(b"\0"):
            # Shards that were joined with `cat` have blank blocks between them.
            at += _BLOCK
            continue
        try:
            length = int(extended.pop(b"size")) if b"size" in extended else _number(header[124:136])
            is_sound = sum(header) - sum(header[148:156]) + 256 == _number(header[148:156]) and length >= 0
        except ValueError:
            is_sound = False
        if not is_sound:
            raise InputError(f"{shown} is damaged at byte {at:,}, or is no plain tar file.")
        start, kind = at + _BLOCK, header[156:157]
        if start + length > size:
            break
        at = start + -(-length // _BLOCK) * _BLOCK
        if kind == _PAX:
            extended.update(_PAX_FIELD.findall(file.read(min(length, _MOST_NAME_BYTES))))
            continue
        if kind in _GNU_FIELDS:
            extended[_GNU_FIELDS[kind]] = _text(file.read(min(length, _MOST_NAME_BYTES)))
            continue
        folder = _text(header[345:500]) if header[257:263] == b"ustar\0" else b""
        name = extended.get(b"path") or (folder and folder + b"/") + _text(header[:100])
        if kind == _SPARSE:
            raise InputError(f"{shown} holds sparse files. Write it again without `--sparse`.")
        if kind in _FILES:
            seen[name] = start, length
        elif kind == _HARD_LINK and (target := seen.get(extended.get(b"linkpath") or _text(header[157:257]))):
            seen[name] = target
        extended.clear()
        if name in seen:
            yield name.decode(errors="backslashreplace"), *seen[name]
    else:
        # A whole tar file ends in blank blocks.
        if size and not header.strip(b"\0"):
            return
    raise InputError(f"{shown} is not a whole tar file. Was its download cut short?")


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _number(field: bytes) -> int:
    return int.from_bytes(field[1:]) if field[:1] == b"\x80" else int(_text(field).strip() or b"0", 8)
