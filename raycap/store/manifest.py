"""What is known of each image of a split, in 57 bytes: hashes of its ID, listing and content, and a size."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.corpus import Split
from raycap.store import checksums

_ARRAYS = ("names", "files", "sizes", "contents", "known")
_BATCH = 2**14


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
        return _hashes(self.split.ids)

    @cached_property
    def files(self) -> np.ndarray:
        return _hashes(repr([tuple(file) for file in files]) for files in _files(self.split))

    @cached_property
    def sizes(self) -> np.ndarray:
        return _sizes(self.split)

    def note(self, digests: Mapping[str, str]) -> None:
        for key, digest in digests.items():
            if (row := self.split.file_table.ids.find(key)) >= 0:
                self.contents[row], self.known[row] = (
                    np.frombuffer(bytes.fromhex(digest or "0" * 64), np.uint8),
                    True,
                )

    def learn_from(self, earlier: "Manifest") -> np.ndarray:
        """Takes the digests of the files that are listed as before. Returns which have their old size."""
        rows = self._rows_in(earlier)
        if not (alike := (rows >= 0) & earlier.known[rows] & (earlier.sizes[rows] == self.sizes)).any():
            return alike
        same = alike & (earlier.files[rows] == self.files)
        self.contents[same], self.known[same] = earlier.contents[rows[same]], True
        return alike

    def same_rows(self, earlier: "Manifest") -> np.ndarray:
        """Where each image is in an earlier split, with the same ID and content, or -1."""
        rows = self._rows_in(earlier)
        is_same = (earlier.contents[rows] == self.contents).all(axis=1) & self.known & earlier.known[rows]
        return np.where(is_same, rows, -1)

    def digest(self) -> str:
        """As `Digests.of` gives it for the same files."""
        import pyarrow.compute as pc

        from raycap.corpus.columnar.arrays import in_numpy

        ids, whole = self.split.file_table.ids, hashlib.sha256()
        order = in_numpy(pc.sort_indices(ids.array)).astype(np.int64)
        for rows in np.split(order, range(_BATCH, len(order), _BATCH)):
            digests, is_read = (
                self.contents[rows].tobytes().hex(),
                (self.contents[rows].max(axis=1) > 0).tolist(),
            )
            for place, key in enumerate(ids.at(rows)):
                whole.update(f"{key}\0{digests[64 * place : 64 * place + 64 * is_read[place]]}\0".encode())
        return whole.hexdigest()

    def _rows_in(self, earlier: "Manifest") -> np.ndarray:
        order = np.argsort(earlier.names)
        rows = order[np.searchsorted(earlier.names[order], self.names).clip(max=len(order) - 1)]
        return np.where(earlier.names[rows] == self.names, rows, -1)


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
    batches = split.file_table.table.select(["size"]).to_batches(_BATCH)
    return np.fromiter((size or 0 for batch in batches for size in batch["size"].to_pylist()), np.int64)


def _files(split: Split) -> Iterator[Sequence[ImageFile]]:
    if split.views is not None:
        return map(split.images_of, split.ids)
    return ([file] if file else [] for file in split.file_table.aligned())


def _hashes(texts: Iterable[Any]) -> np.ndarray:
    digests = bytearray()
    for text in texts:
        digests += hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return np.frombuffer(digests, np.uint64)
