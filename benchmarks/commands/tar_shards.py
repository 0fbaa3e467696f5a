"""Opening a corpus and reading every image, from WebDataset's tar shards against a folder with tables.

`decoded` also decodes and resizes each image, as a job does. `bytes` stops at the files' content. Both
sides are in the page cache, and each of the folder's images is a file of its own.
"""

import json
import shutil
import tarfile
from collections.abc import Callable
from functools import partial
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.common.inputs import SOURCE, Inputs
from benchmarks.common.timing import TURNS, in_turns, lowest_of, timed
from raycap.corpus.image_tables.stretches import Stretches
from raycap.corpus.images.decode import decode
from raycap.corpus.layouts.discover import open_corpus

IMAGES, IN_A_SHARD, READ_AT_ONCE, SIZE = 4000, 1000, 128, 224


def _write_shards(source: Path, folder: Path) -> None:
    split = (corpus := open_corpus(source)).split("test")
    ids, captions, concepts = (
        list(split.ids),
        corpus.labels("test", "captions"),
        corpus.labels("test", "concepts"),
    )
    folder.mkdir()
    for start in range(0, len(ids), IN_A_SHARD):
        with tarfile.open(folder / f"test-{start:06}.tar", "w") as shard:
            for key in ids[start : start + IN_A_SHARD]:
                labels = json.dumps({"caption": captions[key], "cuis": list(concepts[key])}).encode()
                for ending, content in (("jpg", Path(split.files[key].path).read_bytes()), ("json", labels)):
                    (member := tarfile.TarInfo(f"{key}.{ending}")).size = len(content)
                    shard.addfile(member, BytesIO(content))


def _rate(place: Path, use: Callable[[bytes], object]) -> float:
    def read() -> None:
        corpus = open_corpus(place)
        files = list(corpus.split("test").files.values())
        for start in range(0, len(files), READ_AT_ONCE):
            stretches = Stretches(corpus.fs, part := files[start : start + READ_AT_ONCE])
            for file in part:
                use(stretches.content_of(file))

    return IMAGES / timed(read)[0]


def measure(repeats: int = TURNS) -> dict[str, Any]:
    """`peer` is the folder."""
    uses: dict[str, Callable[[bytes], object]] = {"bytes": len, "decoded": partial(decode, size=SIZE)}
    with TemporaryDirectory() as scratch:
        places = {"raycap": Path(scratch, "shards"), "peer": Path(scratch, "folder")}
        shutil.copytree(Inputs(Path(scratch)).corpus({"test": IMAGES}), places["peer"])
        _write_shards(places["peer"], places["raycap"])
        rows = {
            name: in_turns(
                {side: partial(_rate, place, use) for side, place in places.items()},
                repeats,
                "images_per_second",
            )
            for name, use in uses.items()
        }
    return lowest_of(rows) | {"images": IMAGES, "inputs": SOURCE}
