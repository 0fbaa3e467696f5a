"""Fetches images that lie side by side in a tar file or a table's copy with one request."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from threading import Lock
from typing import Any

from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.corpus import content_of, image_content
from raycap.corpus.image_tables.spans import Span

_MOST_BYTES = 2**22
# An object store sends this much in less time than it takes to answer another request.
_GAP = 2**16


@dataclass
class _Stretch:
    start: int
    end: int
    unread: set[ImageFile] = field(default_factory=set)
    content: bytes | None = None
    turn: Lock = field(default_factory=Lock)


class Stretches:
    """Threads may share one. It holds a stretch until each of its images has been asked for."""

    def __init__(self, fs: Any, files: Iterable[ImageFile]) -> None:
        self._fs, self._homes = fs, dict[ImageFile, _Stretch]()
        spans = ((file.path, file.inside.offset, file) for file in files if isinstance(file.inside, Span))
        stretch, last = _Stretch(0, 0), None
        for path, start, file in sorted(each for each in spans if 0 < each[2].size <= _MOST_BYTES):
            end = start + file.size
            if path != last or start > stretch.end + _GAP or end > stretch.start + _MOST_BYTES:
                stretch, last = _Stretch(start, end), path
            stretch.end, self._homes[file] = max(stretch.end, end), stretch
            stretch.unread.add(file)

    def content_of(self, file: ImageFile) -> bytes:
        """As `image_content`, for any file."""
        if (stretch := self._homes.pop(file, None)) is None:
            return image_content(self._fs, file)
        with stretch.turn:
            if (content := stretch.content) is None:
                whole = file._replace(size=stretch.end - stretch.start, inside=Span(stretch.start, ""))
                content = content_of(self._fs, whole)
            stretch.unread.remove(file)
            stretch.content = content if stretch.unread else None
        assert isinstance(file.inside, Span)
        start = file.inside.offset - stretch.start
        return content[start : start + file.size]
