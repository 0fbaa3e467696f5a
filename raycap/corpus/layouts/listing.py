"""Lists the files of a folder or a zip, and tells which of them are images."""

import os
import posixpath
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any

from raycap.corpus.corpus import ImageFile, content_of, read_listed
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.signatures import HEAD, PREAMBLE, holds_no_pixels, is_dicom
from raycap.corpus.layouts.archives import Member, member_head, members_of
from raycap.corpus.stamps import stamped
from raycap.corpus.tables.labels import DICOM_ENDINGS, IMAGE_ENDINGS
from raycap.corpus.tables.rows import Held, Source
from raycap.errors import InputError
from raycap.files import Place, address, fetch, find, info_of, is_local, locate, name_of
from raycap.storage_retries import patiently

_STRAY = re.compile(r"(?:^|/)(?:\.|~\$|__MACOSX(?:/|$))")
# DICOM files are named IM0001 or 1.2.840.113619.5, so only an ending that starts with a letter rules one out.
_NO_DICOM = re.compile(r"(?:\.[a-z][a-z0-9]{0,9}|(?:^|/)dicomdir)$", re.IGNORECASE)
_OF_A_RUN = re.compile(
    r"(.+?/)(?:run\.json|ray\.log|leases/writing-[-0-9a-f.]+json|(?:steps/)?digests/[0-9a-f]{20}\.json)"
)
_REQUESTS = 16

Files = dict[str, ImageFile]
"""By their paths from the corpus's top, in which a zip stands as a folder."""


class Tree:
    """A folder, a zip or one Parquet file. Only what is asked for is listed."""

    def __init__(self, place: Place) -> None:
        self.fs, self.root = locate(place)
        self.address = address(place)
        self.fs.invalidate_cache()
        if not (info := info_of(self.fs, self.root)):
            raise InputError(f"{place} does not exist.")
        self.without_pixels: set[str] = set()
        """The DICOM objects that `sort` has passed over, such as structured reports."""
        self._held: Files | None = None
        if info["type"] == "directory" or self.fs.isdir(self.root):
            return
        if not self.root.lower().endswith((".zip", ".parquet")):
            raise InputError(f"{place} is not a folder, a zip or a Parquet file.")
        file = stamped(self.fs, self.root, info)
        self._held = self.unzipped("", file) if is_zip(self.root) else {last(self.root): file}

    @cached_property
    def names(self) -> list[str]:
        """What lies at the top."""
        if self._held is not None:
            return sorted({name.partition("/")[0] for name in self._held})
        paths = patiently(f"list {self.address}", lambda: self.fs.ls(self.root, detail=False))
        return sorted(name for name in map(last, paths) if name and not _STRAY.search(name))

    def enter(self, name: str) -> bool:
        """Takes the one folder that wraps all of a zip for its top."""
        if not self._held or name in self._held:
            return False
        self._held = {path[len(name) + 1 :]: file for path, file in self._held.items()}
        del self.names
        return True

    def below(self, name: str = "") -> Files:
        """One file, or all in a folder."""
        if self._held is not None:
            return {path: file for path, file in self._held.items() if name in ("", path.partition("/")[0])}
        top = len(self.root.rstrip("/")) + 1
        folder = posixpath.join(self.root, name) if name else self.root
        return {file.path[top:]: file for file in list_files(self.fs, folder)}

    def at_top(self, name: str) -> ImageFile | None:
        """One of the `names`, unlisted: whoever reads it finds out what is wrong with it."""
        if self._held is not None:
            return self._held.get(name)
        return ImageFile(posixpath.join(self.root, name), 0, "")

    def unzipped(self, name: str, archive: ImageFile) -> Files:
        if archive.inside:
            raise InputError(f"{self.shown(archive)} is a zip within a zip. Unpack the outer one.")
        return {
            posixpath.join(name, member.name): ImageFile(archive.path, size, archive.stamp, member)
            for member, size in sorted(members_of(self.fs, archive.path))
            if not _STRAY.search(member.name)
        }

    def sort(self, files: Files) -> tuple[Files, Files]:
        """The images, and the other files. Zips are opened unless their images lie unpacked beside them."""
        images, others = self._sorted(files)
        for name in [] if images else list(filter(is_zip, others)):
            inner = self._sorted(self.unzipped(name, others.pop(name)))
            images |= inner[0]
            others |= inner[1]
        return images, others

    def shown(self, file: ImageFile) -> str:
        return file.shown(self.fs)

    def source(self, file: ImageFile) -> Source:
        """A table, for its reader."""
        if not file.inside:
            return self.address + file.path[len(self.root) :]
        try:
            return Held(self.shown(file), content_of(self.fs, file))
        except Unreadable as reason:
            raise InputError(f"Cannot read {self.shown(file)}: {reason}.") from None

    def _sorted(self, files: Files) -> tuple[Files, Files]:
        others = {name: file for name, file in files.items() if not name.lower().endswith(IMAGE_ENDINGS)}
        images = {name: file for name, file in files.items() if name not in others}
        unsure = [name for name in images if name.lower().endswith(DICOM_ENDINGS)]
        unsure += [name for name in others if not _NO_DICOM.search(name)]
        with ThreadPoolExecutor(_REQUESTS) as pool:
            each: Any = map if is_local(self.fs) else pool.map
            for name, head in zip(unsure, each(self._head, [files[name] for name in unsure]), strict=True):
                if is_dicom(head):
                    others.pop(name, None)
                    images[name] = files[name]
                if holds_no_pixels(head):
                    self.without_pixels.add(self.shown(images.pop(name)))
        return {name: file for name, file in files.items() if name in images}, others

    def _head(self, file: ImageFile) -> bytes:
        def read() -> bytes:
            if isinstance(file.inside, Member):
                return member_head(self.fs, file.path, file.inside, HEAD)
            return fetch(self.fs, file.path, 0, min(HEAD, file.size))

        with suppress(Unreadable):
            return read_listed(self.fs, file, read) if file.size > PREAMBLE else b""
        return b""


def without_runs(files: Files) -> Files:
    """raycap's own results may lie among a user's images, with tables and pictures of their own."""
    runs = tuple({match[1] for name in files if (match := _OF_A_RUN.fullmatch(name))})
    return {name: file for name, file in files.items() if not name.startswith(runs)} if runs else files


def is_zip(name: str) -> bool:
    return name.lower().endswith(".zip")


def last(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def list_files(fs: Any, folder: str, above: tuple[str, ...] = ()) -> Iterator[ImageFile]:
    """Every file below a folder, through links too, but for hidden ones and what macOS adds to archives."""
    for path, info in sorted(patiently(f"list {name_of(fs, folder)}", lambda: find(fs, folder)).items()):
        if _STRAY.search(path[len(folder) :]):
            continue
        if not (info.get("islink") and os.path.isdir(path)):
            yield stamped(fs, path, info)
        elif (target := os.path.realpath(path)) not in (visited := (*above, os.path.realpath(folder))):
            yield from (
                file._replace(path=path + file.path[len(target) :])
                for file in list_files(fs, target, visited)
            )
