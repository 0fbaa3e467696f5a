"""Scores captions by metrics that need models, on a pool of actors."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.corpus import content_of
from raycap.corpus.images.basics import MAX_BYTES, Unreadable
from raycap.corpus.images.decode import decode
from raycap.engine.mapper import Mapper
from raycap.engine.resources import Placement
from raycap.files import locate
from raycap.metrics.panel import PanelRecipe
from raycap.metrics.registry import needs_images
from raycap.steps.core.contract import Context
from raycap.steps.core.row_mapping import run_missing, worker_device
from raycap.store.shards import Rows, Shard, read_all

Captions = Mapping[str, str]


def score_on_pool(
    context: Context, recipe: PanelRecipe, predicted: Mapping[str, Captions]
) -> dict[str, dict[str, np.ndarray]]:
    """`predicted` and the result go by split. Each metric's scores are in the order of the gold table."""
    corpus, splits = context.corpus, list(predicted)
    gold = {split: corpus.labels(split, "captions") for split in splits}

    def work(split: str, output: Shard) -> _Pairs:
        ids = context.shard_ids(split, output.number)
        captions = {key: predicted[split][key] for key in ids if key in gold[split]}
        files = corpus.splits[split].files if needs_images(recipe.names) else {}
        return _Pairs(
            split, captions, {key: files[key] for key in captions if key in files}, output, len(ids)
        )

    run_missing(context, splits, _PairScorer(recipe, gold, corpus.address, context.placement), work)
    columns = {
        split: read_all(context.node.shards(split)).take(list(gold[split])).values.T for split in splits
    }
    return {split: dict(zip(recipe.names, columns[split], strict=True)) for split in splits}


class _Pairs(NamedTuple):
    split: str
    captions: dict[str, str]
    files: dict[str, ImageFile]
    output: Shard
    images: int


@dataclass
class _PairScorer(Mapper[_Pairs]):
    recipe: PanelRecipe
    gold: Mapping[str, Mapping[str, str]]
    address: str
    placement: Placement
    weighed_by: str | None = None

    def load(self) -> None:
        # bf16 would move the third digit of a score that is compared with published ones.
        self.panel = self.recipe(worker_device(self.placement, "fp32"))

    def read(self, item: _Pairs) -> dict[str, bytes]:
        contents = {}
        for key, file in item.files.items():
            with suppress(Unreadable):
                contents[key] = content_of(locate(self.address)[0], file) if file.size <= MAX_BYTES else b""
        return contents

    def write(self, item: _Pairs, inputs: dict[str, bytes]) -> int:
        ids, gold = list(item.captions), self.gold[item.split]
        if self.weighed_by != item.split:
            self.panel.weigh_by(list(gold.values()))
            self.weighed_by = item.split
        pixels, readable = self._decoded(ids, inputs)
        scores = self.panel(list(item.captions.values()), [gold[key] for key in ids], pixels)
        # No caption matches an image that cannot be read.
        columns = [each * readable if needs_images([name]) else each for name, each in scores.items()]
        item.output.write(Rows(ids, np.stack(columns, axis=1)))
        return item.images

    def _decoded(
        self, ids: Sequence[str], contents: dict[str, bytes]
    ) -> tuple[np.ndarray | None, np.ndarray]:
        readable = np.zeros(len(ids), bool)
        if (size := self.panel.image_size) is None:
            return None, readable
        pixels = np.zeros((len(ids), size, size, 3), np.uint8)
        for row, key in enumerate(ids):
            with suppress(Unreadable):
                pixels[row], readable[row] = decode(contents.get(key, b""), size), True
        return pixels, readable
