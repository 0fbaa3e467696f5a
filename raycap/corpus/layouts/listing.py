"""Lists the files of a folder or a zip, and tells which of them are images."""

import os
import posixpath
import re
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import pyarrow.compute as pc

from raycap.corpus.columnar.arrays import BATCH, in_numpy, matching
from raycap.corpus.columnar.file_table import FileTable, ImageFile, escaped, joined_files
from raycap.corpus.columnar.texts import Texts
from raycap.corpus.corpus import content_of, head_of, image_content
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.purposes import START, Purpose, purpose_of
from raycap.corpus.images.signatures import PREAMBLE, holds_no_pixels, is_dicom, is_of_private_class
from raycap.corpus.layouts.archives import members_of
from raycap.corpus.layouts.status import Status
from raycap.corpus.layouts.walking import STRAY, listed
from raycap.corpus.patients.headers import Header
from raycap.corpus.stamps import stamped
from raycap.corpus.tables.labels import DICOM_ENDINGS, IMAGE_ENDINGS
from raycap.corpus.tables.rows import Held, Source
from raycap.errors import InputError
from raycap.files import Place, address, info_of, is_local, locate
from raycap.storage_retries import patiently

# DICOM files are named IM0001 or 1.2.840.113619.5, so only an ending that starts with a letter rules one out.
_NO_DICOM = r"(?i)(?:\.[a-z][a-z0-9]{0,9}|(?:^|/)dicomdir)$"
_OF_A_RUN = r"/(?:run\.json|ray\.log|leases/writing-[-0-9a-f.]+json|(?:steps/)?digests/[0-9a-f]{20}\.json)$"
_REQUESTS = 16
CONTAINERS = (".zip", ".parquet", ".tar", ".rows")
_TEXT_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
LISTS = (*_TEXT_TABLES, *(f"{ending}.gz" for ending in _TEXT_TABLES), ".txt", ".xlsx", ".xlsm")
PACKED_TARS = (".tar.gz", ".tgz")

Files = dict[str, ImageFile]
"""By their paths from the corpus's top, in which a zip stands as a folder. Images are in a `FileTable`."""


class Tree:
    """A folder, a zip or one table. Only what is asked for is listed, and only once."""

    def __init__(self, place: Place, status: Status | None = None) -> None:
        self.fs, self.root = locate(place)
        self.address, self.status = address(place), status or Status()
        self.fs.invalidate_cache()
        if not (info := info_of(self.fs, self.root)):
            raise InputError(f"{place} does not exist.")
        self.without_pixels: set[str] = set()
        """The DICOM objects that `sort` has passed over, such as structured reports."""
        self.derived: dict[str, Purpose] = {}
        """The DICOM images that `sort` has found to be localizers, dose screens and the like."""
        self.originals: dict[ImageFile, ImageFile] = {}
        """The DICOM file beside each export that is used in its place."""
        self.headers: dict[Hashable, Header] = {}
        """Of the files that have been read to find their studies."""
        self.sources: dict[ImageFile, Source] = {}
        """The tables that stand behind the names that `become` was given."""
        self.storage: str | None = None
        """An address on `fs`, once that is the storage of the images that the tables list."""
        self._held: FileTable | None = None
        self._sorted: dict[tuple[str, bool], tuple[FileTable, Files]] = {}
        self.is_file = not (info["type"] == "directory" or self.fs.isdir(self.root))
        if not self.is_file:
            return
        if self.root.lower().endswith(PACKED_TARS):
            raise InputError(f"{place} is compressed, so it cannot be read in place. Run gunzip on it first.")
        if not self.root.lower().endswith(CONTAINERS + LISTS):
            raise InputError(f"{place} is not a folder, a zip, a tar file or a table.")
        file = stamped(self.fs, self.root, info)
        self._held = (
            self.unzipped("", file) if is_zip(self.root) else FileTable.listing({last(self.root): file})
        )

    @cached_property
    def names(self) -> list[str]:
        """What lies at the top."""
        if self._held is not None:
            return sorted({name.partition("/")[0] for name in self._held})

        def ask() -> list[str]:
            return (
                os.listdir(self.root)
                if is_local(self.fs)
                else list(map(last, self.fs.ls(self.root, detail=False)))
            )

        return sorted(
            name for name in patiently(f"list {self.address}", ask) if name and not STRAY.search(name)
        )

    def enter(self, name: str) -> bool:
        """Takes the one folder that wraps all of a zip for its top."""
        if not self._held or name in self._held:
            return False
        inner = pc.utf8_replace_slice(self._held.ids.array, 0, len(name) + 1, "")
        self._held = FileTable(Texts(inner), self._held.cells)
        del self.names
        return True

    def become(self, files: Files, sources: dict[ImageFile, Source] | None = None) -> None:
        """From now on it holds these files, and no others."""
        self._held, self._sorted, self.sources = FileTable.listing(files), {}, sources or {}
        vars(self).pop("names", None)

    @property
    def has_met_images(self) -> bool:
        return any(images for images, _ in self._sorted.values())

    def below(self, name: str = "") -> FileTable:
        """One file, or all in a folder."""
        if self._held is None:
            return listed(self.fs, f"{self.root.rstrip('/')}/", name, self.status)
        paths = self._held.ids.array
        inside = in_numpy(pc.starts_with(paths, f"{name}/" if name else "")).copy()
        if name in self._held:
            inside[self._held.ids.index(name)] = True
        return self._held.where(inside)

    def at_top(self, name: str) -> ImageFile | None:
        """One of the `names`, unlisted: whoever reads it finds out what is wrong with it."""
        if self._held is not None:
            return self._held.get(name)
        return ImageFile(posixpath.join(self.root, name), 0, "")

    def unzipped(self, name: str, archive: ImageFile) -> FileTable:
        if archive.inside:
            raise InputError(f"{self.shown(archive)} is a zip within a zip. Unpack the outer one.")
        self.status.doing = f"Listing {self.shown(archive)}"
        members = {
            posixpath.join(name, member.name): ImageFile(archive.path, size, archive.stamp, member)
            for member, size in sorted(members_of(self.fs, archive.path))
            if not STRAY.search(member.name)
        }
        return FileTable.listing(members)

    def sort(self, name: str = "", with_runs: bool = True) -> tuple[FileTable, Files]:
        """The images below a name, and the other files. Zips are opened unless images lie beside them."""
        if (name, with_runs) not in self._sorted:
            images, others = self._told_apart(
                self.below(name) if with_runs else _without_runs(self.below(name))
            )
            if not images and (zips := list(filter(is_zip, others))):
                inner = [self._told_apart(self.unzipped(each, others.pop(each))) for each in zips]
                images = joined_files(each for each, _ in inner)
                others |= {path: file for _, each in inner for path, file in each.items()}
            self._sorted[name, with_runs] = images, others
        images, others = self._sorted[name, with_runs]
        return images, dict(others)

    def without_listings(self) -> "Tree":
        """A light copy, which can still read and name the files that were found."""
        bare = copy(self)
        bare._held, bare._sorted, bare.headers, bare.derived = None, {}, {}, {}
        return bare

    def listings(self) -> list[FileTable]:
        """The images that `sort` has found so far."""
        return [images for images, _ in self._sorted.values() if images]

    def has_listed(self, name: str) -> bool:
        """Whether `sort` has met what is below one of the `names`."""
        return any(each in ("", name) for each, _ in self._sorted)

    def shown(self, file: ImageFile) -> str:
        return str(self.sources[file]) if file in self.sources else file.shown(self.fs)

    def source(self, file: ImageFile) -> Source:
        """A table, for its reader."""
        if file in self.sources:
            return self.sources[file]
        if not file.inside:
            return self.address + file.path[len(self.root) :]
        try:
            return Held(self.shown(file), content_of(self.fs, file))
        except Unreadable as reason:
            raise InputError(f"Cannot read {self.shown(file)}: {reason}.") from None

    def _told_apart(self, files: FileTable) -> tuple[FileTable, Files]:
        names = files.ids.array
        is_image = matching(names, ending_in(IMAGE_ENDINGS)).copy()
        is_other = ~is_image
        unsure = np.flatnonzero(
            matching(names, ending_in(DICOM_ENDINGS)) | is_other & ~matching(names, _NO_DICOM)
        )
        with ThreadPoolExecutor(_REQUESTS) as pool:
            each: Any = map if is_local(self.fs) else pool.map
            for start in range(0, len(unsure), BATCH):
                self.status.doing = f"Telling DICOM images from other files: {start:,} of {len(unsure):,}"
                batch = files.cells.at(rows := unsure[start : start + BATCH])
                for row, file, kind in zip(rows, batch, each(partial(kind_of, self.fs), batch), strict=True):
                    if kind != "other":
                        is_image[row], is_other[row] = kind != "without pixels", False
                    if kind == "without pixels":
                        self.without_pixels.add(self.shown(file))
                    elif kind != "other" and kind != "pictures":
                        self.derived[self.shown(file)] = kind
        return files.where(is_image), files.in_dict(is_other)


def kind_of(fs: Any, file: ImageFile) -> Purpose | Literal["without pixels", "other"]:
    """By its first bytes. Only a DICOM object of a maker's own class is read whole."""
    head = b""
    with suppress(Unreadable):
        head = head_of(fs, file, START) if file.size > PREAMBLE else b""
        if holds_no_pixels(image_content(fs, file) if is_of_private_class(head) else head):
            return "without pixels"
    return purpose_of(head) if is_dicom(head) else "other"


def _without_runs(files: FileTable) -> FileTable:
    """raycap's own results may lie among a user's images, with tables and pictures of their own."""
    kept = np.ones(len(files), bool)
    for run in {re.sub(_OF_A_RUN, "/", name) for name in files.named(_OF_A_RUN)}:
        kept &= ~in_numpy(pc.starts_with(files.ids.array, escaped(run)))
    return files.where(kept)


def ending_in(endings: tuple[str, ...]) -> str:
    return f"(?i)(?:{'|'.join(map(re.escape, endings))})$"


def is_zip(name: str) -> bool:
    return name.lower().endswith(".zip")


def last(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]
