"""Whether several steps' models fit one worker. It reads only files' headers, so the GPUs need not wait."""

import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from raycap.engine.cluster.hardware import Hardware, hardware_of, this_machine
from raycap.engine.cluster.runtime import Runtime
from raycap.engine.resources import Placement
from raycap.errors import InputError
from raycap.models.configs import parameters_of
from raycap.pretrained import Source, checkpoints_of
from raycap.steps.core.contract import Node
from raycap.steps.core.inference import InferenceStep
from raycap.store.checksums import header_of, header_size

# The rest is for their batches.
_SHARE_FOR_WEIGHTS = 0.6
_FITS_ANYWHERE = 2**31
_SMALL_GPU = 2**34


class Room:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self._counts = runtime, dict[Node, int]()

    def holds(self, nodes: Sequence[Node], placement: Placement) -> bool:
        loaded: dict[Hashable, int] = {}
        for node in nodes:
            # A tower is a part of the captioner that reads its tokens.
            if node.step.yields != "tokens" or not any(node in each.parents for each in nodes):
                parts = tuple(loaded_by(node))
                if loads_a_network(node) and not any(map(self._weights, parts)):
                    return False  # Nothing tells its size.
                is_half = placement.gpus and getattr(node.step, "precision", None) != "fp32"
                loaded[parts] = (2 if is_half else 4) * sum(map(self._weights, parts))
        total = sum(loaded.values())
        return total <= _FITS_ANYWHERE or total <= _SHARE_FOR_WEIGHTS * self._memory(placement)

    def _weights(self, node: Node) -> int:
        if node not in self._counts:
            files = ((node.fitted and node.fitted.record()) or {}).get("files", {})
            trained = sum(size for name, size in files.items() if name.endswith(".safetensors")) // 4
            sources = (each for field, each in node.models.items() if node.step.still_reads(field))
            self._counts[node] = trained + sum(map(_count, sources))
        return self._counts[node]

    @cached_property
    def _nodes(self) -> list[Hardware]:
        return (hardware_of(self.runtime.cluster) or []) if self.runtime.has_ray else []

    def _memory(self, placement: Placement) -> float:
        """Of one worker, on the smallest node that it may get."""
        nodes = [each for each in self._nodes if each.room(placement)]
        if placement.gpus:
            return placement.gpus * min((each.gpu_memory or _SMALL_GPU for each in nodes), default=_SMALL_GPU)
        shares = (each.memory / min(each.room(placement), placement.workers) for each in nodes)
        return min(shares, default=this_machine().memory / placement.workers)


def loads_a_network(node: Node) -> bool:
    return isinstance(node.step, InferenceStep) and (node.step.needs() or ("",))[0] == "inference"


def loaded_by(node: Node) -> list[Node]:
    """The steps whose models or trained weights it loads."""
    found = [node] if node.models or node.fitted else []
    for parent in node.parents:
        if not parent.step.applies or parent.step.yields == "tokens":
            found += loaded_by(parent)
    return list(dict.fromkeys(found))


def _count(source: Source) -> int:
    """A model that only the workers have downloaded is counted from its config."""
    with suppress(OSError, ValueError, InputError):
        files = [each for each in checkpoints_of(source) if each.suffix == ".safetensors"]
        return sum(map(_count_in, files)) if files else parameters_of(source)
    return 0


def _count_in(file: Path) -> int:
    with file.open("rb") as opened:
        header = header_of((start := opened.read(8)) + opened.read(header_size(start) - 8))
    return sum(math.prod(each["shape"]) for name, each in header.items() if name != "__metadata__")
