"""Scores many cheap configurations on Ray Tune, a block of them in each trial."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from raycap.engine.tune import ReportEpoch, run_trials
from raycap.errors import RaycapError

Evaluate = Callable[[Any, Sequence[Any]], Sequence[Any]]

# Enough blocks that workers finish together and a crash loses little, and so few that trials cost nothing.
BLOCKS_PER_WORKER = 4
LARGEST_BLOCK = 1000


def block_size(configurations: int, workers: int) -> int:
    return min(LARGEST_BLOCK, math.ceil(configurations / (BLOCKS_PER_WORKER * workers)))


def evaluate_in_blocks(
    evaluate: Evaluate, shared: Any, configurations: Sequence[Any], workers: int
) -> list[Any]:
    """`evaluate(shared, block)` for every block. Returns one value for each configuration."""
    search = _Blocks(configurations, block_size(len(configurations), workers))
    run_trials(search, partial(_trial, evaluate), shared, min(workers, len(configurations)), cpus=1)
    return search.values


def _trial(evaluate: Evaluate, shared: Any, proposal: tuple[int, Sequence[Any]], report: ReportEpoch) -> Any:
    return evaluate(shared, proposal[1])


class _Blocks:
    def __init__(self, configurations: Sequence[Any], size: int) -> None:
        self.blocks = (
            (start, configurations[start : start + size]) for start in range(0, len(configurations), size)
        )
        self.values: list[Any] = [None] * len(configurations)

    def ask(self) -> tuple[int, Sequence[Any]] | None:
        return next(self.blocks, None)

    def tell(self, proposal: tuple[int, Sequence[Any]], outcome: Any) -> None:
        if isinstance(outcome, RaycapError):
            raise outcome
        start, block = proposal
        self.values[start : start + len(block)] = outcome
