"""Steps whose device is pretended: it is busy for a set time an image, and takes no CPU.

The model's thread waits for it, which is stricter than a GPU, whose queue lets that thread run ahead.
"""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np

from raycap.steps.core import BatchSize, Input, Site, Stage, StagedStep
from raycap.steps.core.contract import Context, Facts

LOG = "PRETENDED_LOG"
"""The variable that names the file in which each batch is noted. While it is set, writes are slow too."""
WRITE_SECONDS = 0.03
CONCEPTS = [f"C{number:07}" for number in range(500)]
# As many as InstructBLIP-XL's tower gives: 724 kB.
_TOKENS = np.zeros((257, 1408), np.float16)
_SCORES = np.random.default_rng(0).random((1024, len(CONCEPTS)), np.float32) * 0.503


def slow_down_writes() -> None:
    """Every write to a store on disk ends in one `fsync`."""
    if LOG in os.environ and not isinstance(os.fsync, partial):
        os.fsync = partial(_slowly, os.fsync)


def _slowly(fsync: Callable[[int], None], descriptor: int) -> None:
    time.sleep(WRITE_SECONDS)
    fsync(descriptor)


class _Pretended(StagedStep):
    work = "inference"

    images_a_second: float
    images_a_batch: int = 256

    def rows(self, count: int) -> Any:
        raise NotImplementedError

    def stage(self, site: Site) -> Stage:
        batch = BatchSize(self.images_a_batch, self.images_a_batch)
        return Stage(
            site.node.parents, self._load, batch, {"vocabulary": CONCEPTS} if self.yields == "scores" else {}
        )

    def _load(self) -> Callable[..., Any]:
        slow_down_writes()
        return self._compute

    def _compute(self, ids: list[str], values: Any) -> Any:
        if LOG in os.environ:
            began = time.time()
            time.sleep(seconds := len(ids) / self.images_a_second)
            with open(os.environ[LOG], "a") as log:
                print(began, began + seconds, time.process_time(), file=log)
        return self.rows(len(ids))


class Tagger(_Pretended):
    """About three concepts an image pass 0.5."""

    yields = "scores"
    learns = "concepts"
    images: Annotated[str, Input("pixels")]

    def fit(self, context: Context) -> Facts:
        """As with a real tagger, `predict` goes by the fit's vocabulary to choose which scores it stores."""
        return {"vocabulary": CONCEPTS}

    def rows(self, count: int) -> np.ndarray:
        return _SCORES[:count]


class Tower(_Pretended):
    yields = "tokens"
    images: Annotated[str, Input("pixels")]

    def rows(self, count: int) -> np.ndarray:
        return np.broadcast_to(_TOKENS, (count, *_TOKENS.shape))


class Captioner(_Pretended):
    yields = "captions"
    features: Annotated[str, Input("tokens")]

    def rows(self, count: int) -> list[list[str]]:
        return [["Chest X-ray showing a small effusion on the left."]] * count
