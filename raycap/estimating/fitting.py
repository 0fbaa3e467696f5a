"""Whether a step's estimate fits the nodes, and which settings would make it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

from pydantic import BaseModel

from raycap.engine.cluster.hardware import Hardware
from raycap.engine.resources import Placement
from raycap.errors import InputError
from raycap.sizing.memory import GB, Estimate, Memory
from raycap.steps.captions.caption import Caption
from raycap.steps.captions.train_captioner import TrainCaptioner
from raycap.steps.concepts.train_tagger import CnnTraining
from raycap.steps.core.contract import Node
from raycap.steps.core.inference import InferenceStep
from raycap.steps.core.training import TrainingStep
from raycap.steps.refiners.chat_backend import Chatting

Change = tuple[str, Any]
"""A setting's path inside its step, and a new value."""

_SURE_SHARE = 0.5
"""A step is refused only if it does not fit with this share of what is guessed."""


class Shortfall(NamedTuple):
    is_plain: bool
    said: str


def gigabytes(count: float) -> str:
    return f"{count / GB:,.1f} GB"


def shortfall(estimate: Estimate, placement: Placement, nodes: Sequence[Hardware]) -> Shortfall | None:
    """`nodes` are those that could run it. A GPU of unknown size is taken to be large enough."""
    for share in (_SURE_SHARE, 1.0):
        if said := _lack(estimate, placement, nodes, share):
            return Shortfall(share < 1, said)
    return None


def _lack(estimate: Estimate, placement: Placement, nodes: Sequence[Hardware], share: float) -> str | None:
    def own(memory: Memory) -> float:
        return memory.counted + share * memory.guessed

    # A step on the driver has no workers, and takes no CPU from Ray.
    workers = placement.workers or 1
    slots = {node: node.room(placement) if placement.workers else 1 for node in nodes}
    if not (able := [node for node in nodes if slots[node]]):
        return None
    if placement.gpus:
        large = [
            each
            for each in able
            if not each.gpu_memory or own(estimate.gpu) <= placement.gpus * each.gpu_memory
        ]
        if sum(slots[node] for node in large) < workers:
            size = placement.gpus * min(each.gpu_memory or 0 for each in able if each not in large)
            needs = gigabytes(estimate.gpu.total)
            return f"about {needs} of GPU memory for each worker, which has {gigabytes(size)}"
        able = large
    room = (max(0, node.memory - estimate.host.mapped) // max(1, own(estimate.host)) for node in able)
    if sum(min(slots[node], fit) for node, fit in zip(able, room, strict=True)) >= workers:
        return None
    each = f" for each of {workers} workers" * (workers > 1)
    has = "its node has" if len(able) == 1 else f"its {len(able)} nodes have"
    needs, held = gigabytes(estimate.host.total), gigabytes(sum(node.memory for node in able))
    return f"about {needs} of host memory{each}, and {has} {held}"


def remedy(node: Node, placement: Placement, fits: Callable[[Node], bool]) -> list[Change] | None:
    """The fewest changes with which it fits. Those that keep the step's result go first."""
    same, different = _choices(node, placement)
    for choices in (same, same + different):
        for changes in _combined(choices):
            try:
                if fits(replace(node, step=_changed(node.step, changes))):
                    return list(changes)
            except InputError:
                continue
    return None


def _combined(choices: Sequence[Change]) -> Iterator[tuple[Change, ...]]:
    for size in range(1, len(dict(choices)) + 1):
        yield from (each for each in combinations(choices, size) if len(dict(each)) == size)


def _changed(settings: Any, changes: Sequence[Change]) -> Any:
    for path, value in changes:
        name, _, rest = path.partition(".")
        inner: BaseModel = getattr(settings, name)
        settings = settings.model_copy(update={name: _changed(inner, [(rest, value)]) if rest else value})
    if (
        isinstance(settings, TrainCaptioner)
        and settings.quantize
        and settings.recipe not in ("lora", "bridge")
    ):
        raise InputError("4-bit weights cannot be trained.")
    return settings


def _choices(node: Node, placement: Placement) -> tuple[list[Change], list[Change]]:
    step, workers = node.step, placement.workers
    same: list[Change] = [("resources.gpus", 1)] * (0 < placement.gpus < 1)
    different: list[Change] = []
    if isinstance(step, TrainingStep):
        train, most = step.train, max(1, step.train.batch_size // workers)
        passes = sorted({*(2**power for power in range(most.bit_length())), most})
        # Batch norm would see fewer images at once.
        (different if isinstance(step, CnnTraining) and not step.freeze_norm else same).extend(
            ("train.accumulation", each) for each in passes if each > (train.accumulation or 1)
        )
        same += [("train.activation_checkpointing", True)] * (not train.activation_checkpointing)
        same += [("train.zero_stage", 3)] * (train.zero_stage < 3)
        same += [("train.offload", True)] * (bool(placement.gpus) and not train.offload)
    elif isinstance(step, InferenceStep):
        same += [("batch_size", each) for each in (32, 8, 1) if each < (step.batch_size or 128)]
    same += [
        ("resources.workers", each) for each in sorted({workers // 2, 1}, reverse=True) if 0 < each < workers
    ]
    if placement.gpus and getattr(step, "precision", None) == "fp32":
        different.append(("precision", "bf16"))
    if isinstance(step, TrainCaptioner) and step.recipe not in ("lora", "bridge"):
        different.append(("recipe", "lora"))
    if isinstance(step, TrainCaptioner | Caption | Chatting) and not step.quantize:
        different += [("quantize", "int8")] * (not isinstance(step, TrainCaptioner)) + [("quantize", "nf4")]
    return same, different
