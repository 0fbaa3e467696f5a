"""Projects hours and GPU-hours on more GPUs than were timed, from one worker's measured work."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from raycap.benchmarking.figures import Figures
from raycap.engine.resources import Placement
from raycap.steps.core.training import TrainingStep
from raycap.training.settings import WEIGHTS

if TYPE_CHECKING:
    from raycap.benchmarking.trials import Trials

GPUS_IN_A_NODE = 8
WITHIN_A_NODE, BETWEEN_NODES = 100e9, 10e9
"""The bytes a second that each GPU is assumed to send."""


def traffic_seconds(size: float, workers: int) -> float:
    """For one update: gradients of `size` bytes are reduced in a ring, and as many weights gathered."""
    return (
        2 * size * (workers - 1) / workers / (WITHIN_A_NODE if workers <= GPUS_IN_A_NODE else BETWEEN_NODES)
    )


def projected(trials: "Trials", placement: Placement, figures: Figures, gpus: int) -> Figures:
    """One step on so many GPUs. `figures` are its concluded trials, and `placement` its smallest."""
    step, best = trials.node.step, figures["best"]
    trial = next(each for each in figures["trials"] if best.items() <= each.items())
    if not placement.gpus:
        return {"workers": best["workers"], "seconds": figures["projected_seconds"]}
    workers = int(gpus / placement.gpus)
    workers = min(workers, step.most_workers() or workers)
    if isinstance(step, TrainingStep):
        working = _training(trials, placement, workers, best["precision"]) * figures["images"]
    else:
        working = figures["images"] / (workers * best["images_per_second"] / best["workers"])
    return {"workers": workers, "seconds": figures["copies"] * (trial["start_up_seconds"] + working)}


def _training(trials: "Trials", placement: Placement, workers: int, precision: str) -> float:
    """The seconds for each image. A small share of a batch is slow, so one worker is timed on just that."""
    step = cast(TrainingStep, trials.node.step)
    batch = step.train.batch_size
    share = -(-batch // workers)
    alone = step.model_copy(update={"train": step.train.model_copy(update={"batch_size": share})})
    # As many steps as the trials had, however small they now are.
    smaller = replace(
        trials, node=replace(trials.node, step=alone), images=max(1, trials.images * share // batch)
    )
    rate = smaller.time(replace(placement, workers=1), {"precision": precision})["images_per_second"]
    size = trials.node.fit.files()[WEIGHTS].size / (2 if precision == "bf16" else 1)
    return float(share / rate + getattr(step, "updates", 1) * traffic_seconds(size, workers)) / batch


def totalled(steps: Mapping[str, Figures], gpus: int) -> Figures:
    """All the GPUs are paid for throughout, also while a step uses only some."""
    hours = sum(each["seconds"] for each in steps.values()) / 3600
    return {"gpus": gpus, "hours": hours, "gpu_hours": gpus * hours, "steps": dict(steps)}
