"""Puts a checksum inside each safetensors file, Parquet file and record, and checks it on reading.

A file and its checksum are then written in one piece.

An array shard also has a CRC-32 of each row and of its IDs, under `row_crc32` and `ids_crc32`, because
training reads single rows.
"""

import json
import re
import zlib
from typing import IO, Any

from raycap.errors import RaycapError

ENDINGS = (".safetensors", ".parquet")
_MARK = b"raycap-crc32:"
BLANK = {"checksum": f"{_MARK.decode()}00000000"}
"""The metadata whose zeros become the CRC-32 of all the file's other bytes."""
_OPENING = re.compile(rb'\{"__metadata__":\{"checksum":"' + _MARK)
# The limit of the safetensors format.
_LARGEST_HEADER = 100_000_000


class Damaged(RaycapError):
    """A stored file is missing, cut short or changed."""

    def __init__(self, folder: str, name: str) -> None:
        super().__init__(folder, name)
        self.folder, self.name = folder, name

    def __str__(self) -> str:
        return (
            f"{self.folder}/{self.name} is damaged or missing. To compute it again, run "
            f"`raycap store {self.folder.rpartition('/')[0]} --verify`, and then the job that made it."
        )


def header_size(content: bytes) -> int:
    """Where a safetensors file's values start."""
    if (size := int.from_bytes(content[:8], "little")) > _LARGEST_HEADER:
        raise ValueError("not a safetensors file")
    return 8 + size


def header_of(content: bytes) -> dict[str, Any]:
    return dict(json.loads(content[8 : header_size(content)]))


def sealed_tensors(content: bytes) -> bytes:
    if _OPENING.match(content, 8):
        return content
    head, values = blank_header(content), memoryview(content)[header_size(content) :]
    at = head.index(_MARK) + len(_MARK)
    return b"".join([head[:at], _checksum(head[:at], head[at + 8 :], values), head[at + 8 :], values])


def blank_header(content: bytes) -> bytes:
    """A safetensors file's header, with `BLANK` in it."""
    header = header_of(content)
    about = BLANK | dict(sorted(header.pop("__metadata__", {}).items()))
    text = json.dumps({"__metadata__": about, **header}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def seal_file(file: IO[bytes]) -> None:
    """Fill in the checksum of a file that starts with a `blank_header`."""
    if found := _streamed(file):
        file.seek(found[0])
        file.write(found[1])


def is_intact_file(file: IO[bytes]) -> bool:
    """`is_intact` for safetensors. Only a file without a checksum is read into memory."""
    found = _streamed(file)
    file.seek(found[0] if found else 0)
    return file.read(8) == found[1] if found else _opens(".safetensors", file.read())


def _streamed(file: IO[bytes]) -> tuple[int, bytes] | None:
    """Where the checksum belongs, and what it should be."""
    file.seek(0)
    if not (opening := _OPENING.match(start := file.read(128), 8)):
        return None
    value = zlib.crc32(start[: opening.end()])
    file.seek(opening.end() + 8)
    while chunk := file.read(2**22):
        value = zlib.crc32(chunk, value)
    return opening.end(), b"%08x" % value


def sealed_table(content: bytes) -> bytes:
    """`content` is Parquet with `BLANK` in its footer, or JSON with it."""
    at = content.rindex(_MARK) + len(_MARK)
    return content[:at] + _checksum(content[:at], content[at + 8 :]) + content[at + 8 :]


def is_intact(name: str, content: bytes) -> bool:
    """A file that was stored without a checksum must at least open. JSON is left to its reader."""
    if name.endswith(".safetensors"):
        at = opening.end() if (opening := _OPENING.match(content, 8)) else None
    else:
        at = found + len(_MARK) if (found := content.rfind(_MARK)) >= 0 else None
    if at is None:
        return name.endswith(".json") or _opens(name, content)
    view = memoryview(content)
    return content[at : at + 8] == _checksum(view[:at], view[at + 8 :])


def _checksum(*parts: bytes | memoryview) -> bytes:
    value = 0
    for part in parts:
        value = zlib.crc32(part, value)
    return b"%08x" % value


def _opens(name: str, content: bytes) -> bool:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        if name.endswith(".parquet"):
            table = parquet.ParquetFile(pa.BufferReader(content))
            table.read().validate(full=True)
            return b"checksum" not in (table.metadata.metadata or {})
        header = header_of(content)
        # A file that has the key, and no mark, was sealed once.
        if "checksum" in header.pop("__metadata__", {}):
            return False
        ends = [tensor["data_offsets"][1] for tensor in header.values()]
        return bool(header_size(content) + max(ends, default=0) == len(content))
    except MemoryError:  # Arrow's is an ArrowException too.
        raise
    except (ValueError, LookupError, TypeError, OSError, pa.ArrowException):
        return False
