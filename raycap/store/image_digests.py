"""Names a split's images for fingerprints, and remembers each image's digest, so that none is read twice."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from raycap.corpus.corpus import Split, in_stored_order
from raycap.corpus.layouts.parquet_images import forget_groups
from raycap.pieces import Each, in_turn, pieces_of
from raycap.progress import Progress
from raycap.store.digests import Digests, digest_in_listing, file_digest
from raycap.store.folder import PARTIAL, Folder, Garbled
from raycap.store.manifest import Manifest, Noted, joined_digest, listing_of, shape_of
from raycap.store.results import Result

FEW_IMAGES = 4096
FEW_BYTES = 2**29
"""The driver reads so many new images itself. More are left to the workers, which read them anyway."""
_LISTED = "listed-"
_MANIFESTS = "images"
_NOTES = "read"
_MANIFEST = re.compile(r"([-0-9a-z]+)\.([0-9a-f]{20})\.safetensors")
_NAME = re.compile(rf"((?:{_LISTED})?[0-9a-f]{{20}}|[0-9a-f]{{64}})\.json")
_RECENT = 8
_CHUNK = 4096
_NOTES_A_PIECE = 256


@dataclass
class ImageDigests:
    """A split's token is the digest of its IDs and contents.

    A large new split gets one from its listing instead, so that work starts at once. When the workers have
    read it, its content's digest becomes another name for that token, and the files may then be moved.
    """

    digests: Digests
    fs: Any
    progress: Progress | None = None
    manifests: Folder = field(init=False)

    def __post_init__(self) -> None:
        self.manifests = self.digests.folder / _MANIFESTS

    def token(self, split: Split) -> str:
        listing = listing_of(split)
        if token := self._recalled(listing):
            return token
        shape, manifest = shape_of(split), Manifest(split)
        moved = np.zeros(len(split.ids), bool)
        for _, earlier in self._recent(shape):
            moved |= manifest.learn_from(earlier)
            if manifest.known.all():
                break
        is_free = any(map(digest_in_listing, islice(split.files.values(), _RECENT)))
        is_read = is_free or _is_little(manifest, ~manifest.known & ~moved) or self._has_older_results()
        # An image of the same ID and size is probably a copy, and reading it saves all work on it.
        self._read(manifest, ~manifest.known & (moved | is_read))
        if manifest.known.all():
            token = self._recalled(digest := manifest.digest()) or digest
        else:
            token = f"{_LISTED}{listing}"
        if manifest.known.any():
            self._keep(token, shape, manifest)
        self._remember(listing, token)
        return token

    def notes_for(self, token: str) -> Folder | None:
        """Where workers leave the digests of the images that they read, while some are unknown."""
        is_open = token.startswith(_LISTED) and not self._recalled(token)
        return self.digests.folder / _NOTES / token if is_open else None

    def settle(self, split: Split, token: str, each: Each = in_turn) -> None:
        """Call it once the workers have read the split."""
        if (notes := self.notes_for(token)) is None:
            return
        manifest, names = Manifest(split), sorted(notes.names())
        manifest.hash_in_pieces(each)
        if earlier := self.manifest(token):
            manifest.learn_from(earlier)
        pieces = [
            partial(_noted, notes, names[part.start : part.stop])
            for part in pieces_of(len(names), _NOTES_A_PIECE)
        ]
        manifest.note(list(each(pieces)))
        if _is_little(manifest, ~manifest.known):
            self._read(manifest, ~manifest.known)
        self._keep(token, shape_of(split), manifest)
        if manifest.known.all():
            if not self._recalled(digest := manifest.digest()) and digest not in self._names():
                self._remember(digest, token)
            self._remember(token, digest)
            notes.parent.remove(token)

    def manifest(self, token: str) -> Manifest | None:
        return self._load(self._names().get(token))

    def earlier(self, token: str) -> Iterator[tuple[str, np.ndarray]]:
        """Other splits with some of these images, the closest first: each image's row there, or -1."""
        if len(self._names()) < 2 or (own := self.manifest(token)) is None:
            return
        found = [(other, own.same_rows(each)) for other, each in self._recent("") if other != token]
        yield from sorted(
            (each for each in found if each[1].max() >= 0), key=lambda each: (each[1] < 0).sum()
        )

    def forget(self, is_used: Callable[[str], bool], on_removed_image: Callable[[], None]) -> None:
        """Removes all digests but those that are used. Call it only while no job is running.

        `on_removed_image` is called first, if no split that is used has one of the other splits' images.
        """
        folder, manifests = self.digests.folder, self._names()
        files = folder.files()
        noted = {name.split("/")[1] for name in files if name.startswith(f"{_NOTES}/{_LISTED}")}
        unused = {token for token in {*manifests, *noted} if not is_used(token)}
        kept = [self._load(name) for token, name in manifests.items() if unused and token not in unused]
        for token in unused:
            manifest = self._load(manifests.get(token))
            if manifest is None or not manifest.is_among(filter(None, kept)):
                on_removed_image()
                break
        for name in files:
            if named := _NAME.fullmatch(name):
                if not is_used(named[1]) and not is_used(self._recalled(named[1]) or ""):
                    folder.unlink(name)
            elif name.endswith(PARTIAL):
                folder.unlink(name)
        for token in unused:
            (folder / _NOTES).remove(token)
            if token in manifests:
                self.manifests.unlink(manifests[token])

    def _names(self) -> dict[str, str]:
        """Each token's manifest, the newest first."""
        files = self.manifests.files()
        newest = sorted(files, key=lambda name: -files[name].modified)
        return {match[1]: match[0] for match in map(_MANIFEST.fullmatch, newest) if match}

    def _recent(self, shape: str) -> Iterator[tuple[str, Manifest]]:
        names = self._names()
        twins = [token for token, name in names.items() if f".{shape}." in name]
        for token in dict.fromkeys([*twins[:_RECENT], *list(names)[:_RECENT]]):
            if manifest := self._load(names[token]):
                yield token, manifest

    def _load(self, name: str | None) -> Manifest | None:
        with suppress(FileNotFoundError):
            return Manifest.parsed(self.manifests.read(name)) if name else None
        return None

    def _keep(self, token: str, shape: str, manifest: Manifest) -> None:
        if self.digests.remember:
            self.manifests.write(f"{token}.{shape}.safetensors", manifest.content())

    def _recalled(self, name: str) -> str | None:
        with suppress(FileNotFoundError, Garbled, KeyError):
            return str(self.digests.folder.read_record(f"{name}.json")["digest"])
        return None

    def _remember(self, name: str, token: str) -> None:
        if self.digests.remember:
            self.digests.folder.write_record(f"{name}.json", {"digest": token})

    def _has_older_results(self) -> bool:
        """Those from before there were manifests can only be found by their images' content."""
        store, known = self.digests.folder.parent, self._names()
        records = (
            Result(f"{store.address}/{name}").record()
            for name in store.names()
            if name.startswith("decode-rows-")
        )
        tokens = (str(each["identity"].get("images")) for each in records if each)
        return any(len(token) == 64 and token not in known for token in tokens)

    def _read(self, manifest: Manifest, wanted: np.ndarray) -> None:
        split = manifest.split
        if not wanted.any():
            return
        order = in_stored_order(split.files, split.file_table.ids.at(np.flatnonzero(wanted)))

        def digest(key: str) -> str:
            return joined_digest(
                [file_digest(self.fs, each) for each in split.images_of(key)], split.views is not None
            )

        progress, found = self.progress or Progress(False), []
        with progress.meter("Reading images", len(order)) as meter, ThreadPoolExecutor(16) as pool:
            for start in range(0, len(order), _CHUNK):
                chunk = order[start : start + _CHUNK]
                found.append(Noted.of(dict(zip(chunk, pool.map(digest, chunk), strict=True))))
                meter.update(start + len(chunk))
        manifest.note(found)
        forget_groups()


def leave_note(notes: Folder, digests: Mapping[str, str]) -> None:
    """For a worker: the digest of each of these IDs."""
    name = f"{hashlib.sha256(repr(list(digests)).encode()).hexdigest()[:20]}.json"
    notes.write_record(name, {"digests": digests}, indent=None)


def _noted(notes: Folder, names: Sequence[str]) -> Noted:
    def read(name: str) -> dict[str, str]:
        with suppress(FileNotFoundError, Garbled, KeyError):
            return dict(notes.read_record(name)["digests"])
        return {}

    with ThreadPoolExecutor(16) as pool:
        return Noted.of({key: digest for note in pool.map(read, names) for key, digest in note.items()})


def _is_little(manifest: Manifest, rows: np.ndarray) -> bool:
    return bool(rows.sum() <= FEW_IMAGES and manifest.sizes[rows].sum() <= FEW_BYTES)
