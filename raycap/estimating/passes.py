"""The passes that a training will choose on its GPUs, by the estimate and not by measuring."""

from collections.abc import Callable
from dataclasses import replace

from raycap.sizing.memory import Estimate
from raycap.training.passes import Plan, passes_that_fit
from raycap.training.settings import Training


def likely_plan(
    settings: Training, workers: int, memory: float, estimate: Callable[[Training], Estimate]
) -> tuple[Plan, Estimate]:
    """`memory` is a worker's, in bytes. If no plan fits, it gives the smallest."""
    share, given = -(-settings.batch_size // workers), settings.activation_checkpointing

    def of(passes: int, recomputes: bool) -> Estimate:
        return estimate(
            settings.model_copy(update={"accumulation": passes, "activation_checkpointing": recomputes})
        )

    for recomputes in (False, True) if given is None else (given,):
        passes = settings.accumulation or 1
        if settings.accumulation is None and share > 1:
            one, whole = (of(each, recomputes).gpu.total for each in (share, 1))
            row = (whole - one) / (share - 1)
            passes = passes_that_fit(settings, workers, row, memory - (one - row))
        if (found := of(passes, recomputes)).gpu.total <= memory:
            break
    return replace(Plan.as_set(settings), passes=passes, recomputed=float(recomputes)), found
