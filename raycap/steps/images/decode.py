"""`decode`: image files to square uint8 arrays, once, on CPU tasks."""

import json
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field

from raycap.corpus.corpus import ImageFile, image_content, in_stored_order
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import Fit, decode
from raycap.corpus.stamps import matches_listed_hash, require_unchanged
from raycap.engine.mapper import Mapper
from raycap.files import is_local, locate
from raycap.steps.core.contract import Context, Facts, Node, RayStep
from raycap.steps.core.row_mapping import run_missing
from raycap.steps.images.misread_files import MISREAD_FILES
from raycap.steps.images.negative_tiffs import NEGATIVE_TIFFS
from raycap.store.shards import Rows, Shard

_REJECTS = ".rejects.json"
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

    def apply(self, context: Context, splits: Sequence[str]) -> dict[str, Facts]:
        def work(split: str, output: Shard) -> _Files:
            files = context.corpus.splits[split].files
            return _Files({key: files.get(key) for key in context.shard_ids(split, output.number)}, output)

        run_missing(
            context, splits, _Decoder(context.corpus.address, self.size, self.shape, self.draft), work
        )
        facts = {}
        for split in splits:
            result = context.node.rows[split]
            lists = [
                json.loads(result.read(name)) for name in sorted(result.names()) if name.endswith(_REJECTS)
            ]
            facts[split] = {"rejects": {key: reason for each in lists for key, reason in each.items()}}
        return facts


def decoder_of(pixels: Node) -> Decode:
    """The step that gave these pixels their size and shape, which a step that changes them must keep."""
    return next(each.step for each in reversed(pixels.lineage()) if isinstance(each.step, Decode))


class _Files(NamedTuple):
    files: dict[str, ImageFile | None]
    output: Shard


@dataclass
class _Decoder(Mapper[_Files]):
    address: str
    size: int
    shape: Fit
    draft: bool = False
    listed_on: str = field(default_factory=socket.gethostname)
    has_model = False

    def read(self, item: _Files) -> tuple[Rows, dict[str, str]]:
        fs, _ = locate(self.address)
        pixels = np.empty((len(item.files), self.size, self.size, 3), np.uint8)
        rows = {key: row for row, key in enumerate(item.files)}
        unsure = {file.path: file for file in item.files.values() if file}

        def load(key: str) -> str | None:
            try:
                content = image_content(fs, file := item.files[key])
                if file and not file.inside and not is_local(fs) and matches_listed_hash(file, content):
                    unsure.pop(file.path, None)
                pixels[rows[key]] = decode(content, self.size, self.shape, self.draft)
            except Unreadable as reason:
                return str(reason)
            return None

        order = in_stored_order(item.files, item.files)
        with ThreadPoolExecutor(_REQUESTS) as pool:
            each: Any = map if is_local(fs) else pool.map
            reasons = dict(zip(order, each(load, order), strict=True))
            # The shard is stored under the fingerprint of the files as they were listed.
            here = self.listed_on == socket.gethostname()
            list(each(partial(require_unchanged, fs, listed_here=here), unsure.values()))
        rejects = {key: reason for key in item.files if (reason := reasons[key])}
        ids = [key for key in item.files if key not in rejects]
        return Rows(ids, pixels[[rows[key] for key in ids]] if rejects else pixels), rejects

    def write(self, item: _Files, inputs: tuple[Rows, dict[str, str]]) -> int:
        rows, rejects = inputs
        # The shard goes last, because its presence marks the work as done.
        if rejects:
            item.output.folder.write(f"{item.output.number:06}{_REJECTS}", json.dumps(rejects).encode())
        item.output.write(rows)
        return len(item.files)
