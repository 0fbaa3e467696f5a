"""`decode`: image files to square uint8 arrays, on CPUs."""

import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field

from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.corpus import Split, image_content, in_stored_order
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import Fit, decode
from raycap.corpus.images.views import STUDY_VIEWS, decode_views
from raycap.corpus.images.windows import Windows
from raycap.corpus.stamps import matches_listed_hash, require_unchanged
from raycap.engine.mapper import Mapper
from raycap.files import is_local, locate
from raycap.steps.core.contract import Context, Facts, Feed, Node, RayStep, by_image
from raycap.steps.core.row_mapping import run_missing
from raycap.steps.images.misread_files import MISREAD_FILES
from raycap.steps.images.negative_tiffs import NEGATIVE_TIFFS
from raycap.storage_retries import StorageError
from raycap.store.folder import Folder
from raycap.store.image_digests import leave_note
from raycap.store.results import Result
from raycap.store.shards import Rows, Shard

# An object store answers each request slowly, and many at once.
_REQUESTS = 8


class Decode(RayStep):
    kind = "decode"
    yields = "pixels"
    work = "tasks"
    corrections = (NEGATIVE_TIFFS, MISREAD_FILES)

    size: int = Field(224, ge=16, le=2048)
    """The side of the square that each image becomes, in pixels."""
    shape: Fit = "stretch"
    """`stretch` fills the square. `pad` keeps the aspect ratio. `shrink` reduces only a side that is too
    long, and pads."""
    draft: bool = False
    """Decode a large JPEG at a reduced size, which is faster and gives slightly different pixels."""
    window: Windows | None = None
    """The window for CT and NIfTI files, in place of their own: a name such as `lung`, or a `level` and a
    `width`. A list of three gives the red, green and blue."""
    views: int | None = Field(None, ge=1, le=64)
    """The most images in one row: of a study, or slices of a volume. By default 4 for a study, and else 1."""

    def slots(self, split: Split) -> int | None:
        """The length of its rows' axis of images, or None where a row is one image and has no such axis."""
        if split.views is not None:
            return self.views or STUDY_VIEWS
        return None if self.views == 1 else self.views

    def row(self, files: Sequence[Any], read: Callable[[Any], bytes], slots: int | None) -> np.ndarray:
        """The pixels of one ID. Raises `Unreadable`."""
        if slots:
            return decode_views(files, read, slots, self.size, self.shape, self.draft, self.window)
        if not files:
            raise Unreadable("no image file")
        return decode(read(files[0]), self.size, self.shape, self.draft, self.window)

    @by_image
    def apply(self, context: Context, splits: Sequence[str]) -> dict[str, Facts]:
        item = self.feed(context).item
        decoder = _Decoder(context.corpus.address, self)
        run_missing(context, splits, decoder, lambda split, output: item(split, output, False))
        return {split: {"rejects": context.node.rows[split].noted_rejects()} for split in splits}

    def feed(self, context: Context) -> Feed:
        def item(split: str, output: Shard, always_notes: bool) -> _Files:
            part, ids = context.corpus.splits[split], context.shard_ids(split, output.number)
            files = {key: part.images_of(key) for key in ids}
            is_study = part.views is not None
            return _Files(
                files, self.slots(part), output, always_notes, context.undigested.get(split), is_study
            )

        return Feed(_Feeder(_Decoder(context.corpus.address, self)), item)


def decoder_of(pixels: Node) -> Decode:
    """The step that gave these pixels their size and shape, which a step that changes them must keep."""
    return next(each.step for each in reversed(pixels.lineage()) if isinstance(each.step, Decode))


class _Files(NamedTuple):
    files: dict[str, Sequence[ImageFile]]
    slots: int | None
    output: Shard
    always_notes: bool
    digests: Folder | None
    """Where to note the digests of the files, if the driver has not read them."""
    is_study: bool


@dataclass
class _Decoder(Mapper[_Files]):
    address: str
    step: Decode
    listed_on: str = field(default_factory=socket.gethostname)
    has_model = False
    decodes = threaded = True

    def read(self, item: _Files) -> tuple[Rows, dict[str, str]]:
        fs, _ = locate(self.address)
        side, slots = self.step.size, [item.slots] if item.slots else []
        pixels = np.empty((len(item.files), *slots, side, side, 3), np.uint8)
        rows = {key: row for row, key in enumerate(item.files)}
        unsure = {file.path: file for files in item.files.values() for file in files}
        digests: dict[ImageFile, str] = {}

        def content_of(file: ImageFile) -> bytes:
            content = image_content(fs, file)
            if item.digests:
                digests[file] = sha256(content).hexdigest()
            if not file.inside and not is_local(fs) and matches_listed_hash(file, content):
                unsure.pop(file.path, None)
            return content

        def load(key: str) -> str | None:
            try:
                pixels[rows[key]] = self.step.row(item.files[key], content_of, item.slots)
            except Unreadable as reason:
                return str(reason)
            return None

        order = in_stored_order({key: files[0] for key, files in item.files.items() if files}, item.files)
        with ThreadPoolExecutor(_REQUESTS) as pool:
            each: Any = map if is_local(fs) else pool.map
            reasons = dict(zip(order, each(load, order), strict=True))
            # The shard is stored under the fingerprint of the files as they were listed.
            here = self.listed_on == socket.gethostname()
            list(each(partial(require_unchanged, fs, listed_here=here), unsure.values()))
        if item.digests:
            whole = {
                key: files for key, files in item.files.items() if all(file in digests for file in files)
            }
            leave_note(
                item.digests, {key: [digests[each] for each in whole[key]] for key in whole}, item.is_study
            )
        rejects = {key: reason for key in item.files if (reason := reasons[key])}
        ids = [key for key in item.files if key not in rejects]
        return Rows(ids, pixels[[rows[key] for key in ids]] if rejects else pixels), rejects

    def write(self, item: _Files, inputs: tuple[Rows, dict[str, str]]) -> int:
        rows, rejects = inputs
        # The shard goes last, because its presence marks the work as done.
        if rejects:
            item.output.note_rejects(rejects)
        item.output.write(rows)
        return len(item.files)


@dataclass
class _Feeder(Mapper[_Files]):
    decoder: _Decoder

    def read(self, item: _Files) -> Rows:
        rows, rejects = self.decoder.read(item)
        if item.always_notes:
            item.output.note_rejects(rejects)
        elif rejects:
            _require_known(rejects, item.output)
        return rows


def _require_known(rejects: dict[str, str], shard: Shard) -> None:
    """An earlier step has read these files, so a new failure would drop an image without a word."""
    result = Result(shard.folder.address)
    known = result.facts["rejects"] if result.is_stored else result.noted_rejects()
    for key in sorted(rejects.keys() - known.keys()):
        raise StorageError(f"The image {key} was read earlier, and now cannot be: {rejects[key]}. Run again.")
