"""Which examples each worker takes at each step. It follows from the seed, so any step can be resumed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import distributed

from raycap.stopwatch import phase
from raycap.training.objective import Examples, Objective

READ_AHEAD = 3

T = TypeVar("T")


class Share(NamedTuple):
    """One worker's part of one optimizer step."""

    passes: list[tuple[dict[str, Any], bool]]
    """Each pass's batch, and whether it counts. Workers must all make every pass, so a short step pads."""
    weight: int
    """The weight of the whole step, over all workers."""
    images: int


def encoded_together(encode: Callable[[list[Any]], Sequence[Any]], labels: list[Any]) -> Sequence[Any]:
    """The targets of all labels. Each worker encodes its share, which for captions means tokenising."""
    rank, world = distributed.get_rank(), distributed.get_world_size()
    if world == 1 or len(labels) < world:
        return encode(labels)
    parts: list[Any] = [None] * world
    own = labels[len(labels) * rank // world : len(labels) * (rank + 1) // world]
    distributed.all_gather_object(parts, list(encode(own)))
    return [target for part in parts for target in part]


def epoch_order(count: int, seed: int, epoch: int) -> list[int]:
    return np.random.default_rng([seed, epoch]).permutation(count).tolist()


def cut(order: Sequence[T], size: int) -> list[Sequence[T]]:
    return [order[start : start + size] for start in range(0, len(order), size)]


def shares(
    objective: Objective,
    examples: Examples,
    steps: Iterable[Sequence[int]],
    passes: int,
    rank: int,
    world: int,
    gpu: torch.device | None = None,
    fixed: bool = False,
) -> Iterator[Share]:
    """Read and collate this worker's shares, a few steps ahead of their use.

    For a `gpu` they are pinned, so that they travel while it computes. `fixed` pads them to few shapes.
    """

    def prepare(step: Sequence[int]) -> Share:
        weights = {row: objective.weight(examples.targets[row]) for row in step}
        # Rows of like length share a pass, which saves padding and leaves the step's gradient as it is.
        ordered = np.array(sorted(step, key=weights.__getitem__, reverse=True))
        batches = []
        for group in np.array_split(ordered, passes):
            mine = group[rank::world].tolist()
            rows = mine or ordered[-1:].tolist()
            batch = objective.collate(examples.fetch(rows), [examples.targets[row] for row in rows])
            batch = objective.fixed(batch) if fixed else batch
            batches.append((batch if gpu is None else _pinned(batch, gpu), bool(mine)))
        return Share(batches, sum(weights.values()), len(step))

    with ThreadPoolExecutor(READ_AHEAD) as pool:
        ahead: deque[Future[Share]] = deque()
        for step in steps:
            ahead.append(pool.submit(prepare, step))
            if len(ahead) > READ_AHEAD:
                yield _awaited(ahead.popleft())
        while ahead:
            yield _awaited(ahead.popleft())


@phase("read")
def _awaited(share: "Future[Share]") -> Share:
    return share.result()


def _pinned(batch: dict[str, Any], gpu: torch.device) -> dict[str, Any]:
    # A new thread's device is the first GPU, where pinning would open a context for every worker.
    with torch.cuda.device(gpu):
        return {name: each.pin_memory() if torch.is_tensor(each) else each for name, each in batch.items()}
