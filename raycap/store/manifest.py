"""What is known of each image of a split, in 57 bytes: hashes of its ID, listing and content, and a size."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from safetensors.numpy import load, save

from raycap.corpus.columnar.arrays import from_bytes, in_numpy, numbers, positions, taken, texts, to_bytes
from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.corpus import Split
from raycap.corpus.splits import subset
from raycap.pieces import Each, pieces_of
from raycap.store import checksums

_ARRAYS = ("names", "files", "sizes", "contents", "known")
_BATCH = 2**14


class Noted(NamedTuple):
    """Some images' digests."""

    ids: pa.Array
    contents: np.ndarray

    @staticmethod
    def of(digests: Mapping[str, str]) -> "Noted":
        contents = bytes.fromhex("".join(digest or "0" * 64 for digest in digests.values()))
        return Noted(texts(digests), np.frombuffer(contents, np.uint8).reshape(-1, 32))


class Manifest:
    def __init__(self, split: Split) -> None:
        self.split = split
        self.contents = np.zeros((len(split.ids), 32), np.uint8)
        """SHA-256, or zeros for a file that cannot be read."""
        self.known = np.zeros(len(split.ids), bool)

    @staticmethod
    def parsed(content: bytes) -> "Manifest | None":
        if not checksums.is_intact(".safetensors", content):
            return None
        vars(manifest := Manifest(Split([], {}))).update(load(content))
        return manifest

    def content(self) -> bytes:
        return checksums.sealed_tensors(save({name: getattr(self, name) for name in _ARRAYS}))

    @cached_property
    def names(self) -> np.ndarray:
        return hashes_of(self.split.ids)

    @cached_property
    def files(self) -> np.ndarray:
        return hashes_of(repr([tuple(file) for file in files]) for files in _files(self.split))

    @cached_property
    def sizes(self) -> np.ndarray:
        return _sizes(self.split)

    def hash_in_pieces(self, each: Each) -> None:
        """Fills in `names` and `files`, which take several seconds for a million images."""
        bare = Split(self.split.ids, self.split.files, views=self.split.views)
        parts = (
            subset(bare, np.arange(rows.start, rows.stop)) for rows in pieces_of(len(bare.ids), 2 * _BATCH)
        )
        hashes = zip(*each([partial(_names_and_files, part) for part in parts]), strict=True)
        self.names, self.files = map(np.concatenate, hashes)

    def note(self, notes: Sequence[Noted]) -> None:
        if notes:
            rows = positions(pa.concat_arrays([each.ids for each in notes]), self.split.file_table.ids.array)
            self.contents[rows[rows >= 0]] = np.concatenate([each.contents for each in notes])[rows >= 0]
            self.known[rows[rows >= 0]] = True

    def learn_from(self, earlier: "Manifest") -> np.ndarray:
        """Takes the digests of the files that are listed as before. Returns which have their old size.

        A Parquet cell's size is not known, so it may be any.
        """
        rows = self._rows_in(earlier)
        may_be_same = (earlier.sizes[rows] == self.sizes) | (earlier.sizes[rows] == 0) | (self.sizes == 0)
        if not (alike := (rows >= 0) & earlier.known[rows] & may_be_same).any():
            return alike
        same = alike & (earlier.files[rows] == self.files)
        self.contents[same], self.known[same] = earlier.contents[rows[same]], True
        return alike

    def same_rows(self, earlier: "Manifest") -> np.ndarray:
        """Where each image is in an earlier split, with the same ID and content, or -1."""
        rows = self._rows_in(earlier)
        is_same = (earlier.contents[rows] == self.contents).all(axis=1) & self.known & earlier.known[rows]
        return np.where(is_same, rows, -1)

    def copies(self, other: "Manifest") -> np.ndarray:
        """The rows whose content it has too, under any ID."""
        own, theirs = (each.contents[:, :8].copy().view(np.uint64).ravel() for each in (self, other))
        return np.flatnonzero(np.isin(own, theirs) & (own != 0))

    def is_among(self, others: Iterable["Manifest"]) -> bool:
        """Whether each of its images is in one of these. One that was never read goes by its listing."""
        found = np.zeros(len(self.names), bool)
        for other in others:
            found |= (self.same_rows(other) >= 0) | np.isin(self.files, other.files)
        return bool(found.all())

    def digest(self) -> str:
        """As `Digests.of` gives it for the same files."""
        ids, whole = self.split.file_table.ids, hashlib.sha256()
        order = in_numpy(pc.sort_indices(ids.array)).astype(np.int64)
        for rows in np.split(order, range(_BATCH, len(order), _BATCH)):
            contents = self.contents[rows]
            is_read = contents.any(axis=1)
            digests = from_bytes(
                bytearray(contents[is_read].tobytes().hex(), "ascii"), np.append(0, 64 * is_read.cumsum())
            )
            empty, nul = texts(["", "\0"])
            lines, offsets = to_bytes(
                pc.binary_join_element_wise(taken(ids.array, rows), digests, empty, nul)
            )
            whole.update(lines[: offsets[-1]].data)
        return whole.hexdigest()

    def _rows_in(self, earlier: "Manifest") -> np.ndarray:
        order = np.argsort(earlier.names)
        rows = order[np.searchsorted(earlier.names[order], self.names).clip(max=len(order) - 1)]
        return np.where(earlier.names[rows] == self.names, rows, -1)


def _names_and_files(split: Split) -> tuple[np.ndarray, np.ndarray]:
    return (manifest := Manifest(split)).names, manifest.files


def joined_digest(files: Sequence[str], is_study: bool) -> str:
    """One ID's digest, from those of its files."""
    return hashlib.sha256("\0".join(files).encode()).hexdigest() if is_study else "".join(files)


def listing_of(split: Split) -> str:
    """Changes whenever an ID, or a file's place or stamp, does."""
    whole = hashlib.sha256(ascii(split.file_table.prefix).encode())
    for batch in split.file_table.table.to_batches(_BATCH):
        whole.update(repr(batch.to_pydict()).encode())
    for files in _files(split) if split.views is not None else ():
        whole.update(ascii([tuple(file) for file in files]).encode())
    return whole.hexdigest()[:20]


def shape_of(split: Split) -> str:
    """The same for a copy of the split, wherever it lies."""
    return hashlib.sha256(_sizes(split).tobytes()).hexdigest()[:20]


def _sizes(split: Split) -> np.ndarray:
    if split.views is not None:
        return np.fromiter((sum(file.size for file in files) for files in _files(split)), np.int64)
    sizes = split.file_table.cells.columns["size"]
    return in_numpy(pc.coalesce(sizes, numbers(np.zeros(1, np.int64))[0]))


def _files(split: Split) -> Iterator[Sequence[ImageFile]]:
    if split.views is not None:
        return map(split.images_of, split.ids)
    return ([file] if file else [] for file in split.file_table.aligned())


def hashes_of(texts: Iterable[Any]) -> np.ndarray:
    digests = bytearray()
    for text in texts:
        digests += hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return np.frombuffer(digests, np.uint64)
