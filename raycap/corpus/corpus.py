"""A corpus in memory: IDs, labels and where the images are. Never the images themselves."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np

from raycap.corpus.columnar.column import Column
from raycap.corpus.columnar.file_table import FileTable, ImageFile
from raycap.corpus.columnar.local_stamps import DANGLING
from raycap.corpus.columnar.texts import Texts
from raycap.corpus.image_tables.spans import Span
from raycap.corpus.images import basics
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import Fit, decode
from raycap.corpus.layouts.archives import Member, member_head, read_member
from raycap.corpus.layouts.parquet_images import Cell, read_cell
from raycap.corpus.tables.columns import Columns
from raycap.corpus.tables.concept_cells import CUI
from raycap.corpus.tables.labels import Origin, Task
from raycap.errors import InputError, sample
from raycap.files import fetch, is_local, name_of
from raycap.storage_retries import StorageError, patiently, reason

T = TypeVar("T")

NO_IMAGE = "the table's row holds no image"


def in_stored_order(files: Mapping[str, ImageFile | None], keys: Iterable[str]) -> list[str]:
    """The order in which to read images, so that each row group or stretch of a file is read once."""

    def place(key: str) -> tuple[Any, ...]:
        file = files.get(key)
        return (file.path, file.inside) if file and isinstance(file.inside, Cell | Span) else ()

    return sorted(keys, key=place)


@dataclass
class Split:
    """Its IDs and files are kept in Arrow, in whatever form they are given. So are a corpus's labels."""

    ids: list[str] | Texts
    """In natural order, whether or not their files exist."""
    files: Mapping[str, ImageFile]
    concepts: Mapping[str, list[str]] | None = None
    manual: Mapping[str, list[str]] | None = None
    captions: Mapping[str, str] | None = None
    unlisted: Sequence[str] = field(default_factory=list)
    """Images in the split's folder that none of its tables names. They are not used."""
    groups: Mapping[str, str] | None = None
    """Each image's patient or article."""
    origins: list[Origin] = field(default_factory=list)
    """Its tables, which may hold the rows of other splits too."""
    unlisted_files: Sequence[str] = field(default_factory=list)
    """Where the `unlisted` are."""
    views: Mapping[str, Sequence[ImageFile]] | None = None
    """All of each study's images, where the IDs are studies. `files` then has the first of each."""
    patients: Mapping[str, str] | None = None
    """The digests of each image's patient, with spaces between them. Two images that share one are of one."""
    text: dict[str, Mapping[str, str]] = field(default_factory=dict)
    """By a prompt's placeholder, each ID's text, as far as `text_of` has been asked for it."""

    def __post_init__(self) -> None:
        ids = self.ids = self.ids if isinstance(self.ids, Texts) else Texts(self.ids)
        if not isinstance(self.files, FileTable) or self.files.ids is not ids:
            self.files = FileTable.of_ids(ids, self.files)

    @property
    def file_table(self) -> FileTable:
        """`files`, with its `table` and its `run` of rows, both in the order of `ids`."""
        assert isinstance(self.files, FileTable)
        return self.files

    def images_of(self, key: str) -> Sequence[ImageFile]:
        """All of a study's images, an image's own file, or none."""
        if self.views is not None:
            return self.views.get(key, ())
        return [self.files[key]] if key in self.files else []

    def patients_in(self, start: int, stop: int) -> list[str]:
        """The `patients` of these rows, with an empty text for each that has none."""
        if isinstance(self.patients, Column) and self.patients.ids is self.ids:
            return [each or "" for each in self.patients.run(start, stop)]
        return [(self.patients or {}).get(key, "") for key in self.ids[start:stop]]

    def labels(self, task: Task) -> Mapping[str, Any] | None:
        return self.concepts if task == "concepts" else self.captions

    def submission_order(self, task: Task) -> Texts:
        """The ground truth's order where there is one. Its rows that have no known label come last."""
        if not (labels := self.labels(task) or self.concepts or self.captions):
            return Texts(self.ids)
        if not self.concepts or labels is not self.concepts or len(self.concepts) == len(self.ids):
            return Texts(labels)
        listed = {key for origin in self.origins if "concepts" in origin.roles for key in origin.ids}
        return Texts(
            [*self.concepts, *(key for key in self.ids if key in listed and key not in self.concepts)]
        )


class ExtraColumns(Protocol):
    """The tables that came with some of a corpus's images."""

    @property
    def originals(self) -> Mapping[ImageFile, ImageFile]:
        """The DICOM file beside each exported picture that is used in its place."""

    @property
    def columns(self) -> Columns:
        """The job's names for the columns that have a role."""

    def names(self, split_name: str, split: Split) -> Sequence[str]: ...

    def rows(self, split_name: str, split: Split, names: Sequence[str]) -> Iterable[dict[str, str]]: ...

    def values(self, split_name: str, split: Split, name: str) -> dict[str, str]: ...


@dataclass
class Corpus:
    address: str
    fs: Any
    splits: dict[str, Split]
    names: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """What the user should know of how it was read."""
    without_pixels: Collection[str] = ()
    """The DICOM objects that were passed over, such as structured reports."""
    study_depth: int | None = None
    """Where the IDs are studies: how far below its study's folder an image lies, 0 if there is none, or -1
    if DICOM headers group the images."""
    has_volumes: dict[tuple[str, ...], bool] = field(default_factory=dict)
    """What `unit_of` has found, by splits. A part of this corpus shares it, and so its rows' shape."""
    is_made: bool = False
    """Whether raycap made its splits."""
    tables: Sequence[ExtraColumns] = field(default=(), compare=False, repr=False)
    """Where `column_of` finds any further column, for each folder or file that the images came from."""
    storage: str | None = None
    """An address on `fs`, if a table lists images that lie on other storage than it does."""

    def __post_init__(self) -> None:
        note = (
            f"Passed over {len(self.without_pixels):,} DICOM objects with no pixels, such as reports: "
            f"{sample(sorted(self.without_pixels))}"
        )
        if self.without_pixels and note not in self.notes:
            self.notes.append(note)

    @property
    def named_labels(self) -> list[str]:
        return named_labels(self.names)

    def split(self, name: str) -> Split:
        if name not in self.splits:
            advice = " Add `resplit` to the job, which makes one." if name == "dev" else ""
            advice += "".join(f" {note}" for note in self.notes)
            raise InputError(f"The job needs the split '{name}', and {self.address} has none.{advice}")
        return self.splits[name]

    def labels(self, split: str, task: Task) -> Mapping[str, Any]:
        labels = self.split(split).labels(task)
        if not labels:
            lack = f"{self.address} has no {task} for the split '{split}' ({split}_{task}.csv)."
            raise InputError(" ".join([lack, *self.notes]))
        return labels


def named_labels(names: Mapping[str, str]) -> list[str]:
    """The labels that are no CUIs."""
    return sorted(label for label, name in names.items() if label == name and not CUI.fullmatch(label))


def load_image(
    fs: Any, file: ImageFile | None, size: int, fit: Fit = "stretch", draft: bool = False
) -> np.ndarray:
    """Raises `Unreadable` for a fault of the file. A fault of the storage is left to fail the step."""
    return decode(image_content(fs, file), size, fit, draft)


def image_content(fs: Any, file: ImageFile | None) -> bytes:
    if file is None:
        raise Unreadable("no image file")
    if file.size > basics.MAX_BYTES:
        raise Unreadable(f"more than {basics.MAX_BYTES:,} bytes")
    return content_of(fs, file)


def content_of(fs: Any, file: ImageFile) -> bytes:
    def read() -> bytes:
        if isinstance(file.inside, Member):
            return read_member(fs, file.path, file.inside, file.size)
        if isinstance(file.inside, Cell):
            return read_cell(fs, file.path, file.stamp, file.inside)
        if isinstance(file.inside, Span):
            return _part_of(fs, file, file.inside.offset, file.size)
        return fetch(fs, file.path, 0)

    return read_listed(fs, file, read)


def head_of(fs: Any, file: ImageFile, length: int) -> bytes:
    """Its first bytes. A Parquet cell comes whole."""

    def read() -> bytes:
        if isinstance(file.inside, Member):
            return member_head(fs, file.path, file.inside, length)
        return _part_of(fs, file, file.inside.offset if isinstance(file.inside, Span) else 0, length)

    if isinstance(file.inside, Cell):
        return content_of(fs, file)
    return read_listed(fs, file, read) if file.size else b""


def _part_of(fs: Any, file: ImageFile, offset: int, length: int) -> bytes:
    return fetch(fs, file.path, offset, offset + min(length, file.size)) if file.size else b""


def read_listed(fs: Any, file: ImageFile, read: Callable[[], T]) -> T:
    """A file that was listed and is gone, or that a server refuses, may be there again in an hour.

    So neither counts as `Unreadable`, which would be stored for good.
    """
    if file.stamp == DANGLING:
        raise Unreadable(NO_IMAGE if file.inside else "no image file")
    name = name_of(fs, file.path)
    try:
        return patiently(f"read {name}", read, (FileNotFoundError, PermissionError))
    except FileNotFoundError:
        raise StorageError(
            f"{name} was there when the job began, and cannot be found now. Every node must see the same "
            "files, until the job ends. Finished work is kept for the next run."
        ) from None
    except PermissionError as error:
        # Only if nobody may read it is that a fault of the file, and mending it then changes its stamp.
        if is_local(fs) and os.path.exists(file.path) and not os.stat(file.path).st_mode & 0o444:
            raise Unreadable("no permission to read the file") from None
        raise StorageError(
            f"Cannot read {name}: {reason(error)}. Finished work is kept for the next run."
        ) from error
