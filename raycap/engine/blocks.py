"""Scores many cheap configurations on Ray Tune, a block of them in each trial."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from raycap.engine.tune import ReportEpoch, run_trials
from raycap.errors import RaycapError

Evaluate = Callable[[Any, Sequence[Any]], Sequence[Any]]
OnBlock = Callable[[range, Sequence[Any]], None]

# Enough blocks that workers finish together and a crash loses little, and so few that trials cost nothing.
BLOCKS_PER_WORKER = 4
LARGEST_BLOCK = 2000


def evaluate_in_blocks(
    evaluate: Evaluate,
    shared: Any,
    configurations: Sequence[Any],
    workers: int,
    on_block: OnBlock | None = None,
) -> list[Any]:
    """`evaluate(shared, block)` for every block. `on_block` gets each one's places and values as it ends."""
    size = min(LARGEST_BLOCK, max(1, math.ceil(len(configurations) / (BLOCKS_PER_WORKER * workers))))
    search = _Blocks(configurations, size, on_block)
    if configurations:
        run_trials(search, partial(_trial, evaluate), shared, min(workers, len(configurations)), cpus=1)
    return search.values


def _trial(
    evaluate: Evaluate, shared: Any, proposal: tuple[range, Sequence[Any]], report: ReportEpoch
) -> Any:
    return evaluate(shared, proposal[1])


class _Blocks:
    def __init__(self, configurations: Sequence[Any], size: int, on_block: OnBlock | None) -> None:
        self.configurations, self.size, self.on_block = configurations, size, on_block
        self.starts = iter(range(0, len(configurations), size))
        self.values: list[Any] = [None] * len(configurations)

    def ask(self) -> tuple[range, Sequence[Any]] | None:
        if (start := next(self.starts, None)) is None:
            return None
        block = self.configurations[start : start + self.size]
        return range(start, start + len(block)), block

    def tell(self, proposal: tuple[range, Sequence[Any]], outcome: Any) -> None:
        if isinstance(outcome, RaycapError):
            raise outcome
        places = proposal[0]
        self.values[places.start : places.stop] = outcome
        if self.on_block:
            self.on_block(places, outcome)
