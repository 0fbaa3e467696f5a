"""Writes a job's repeated steps out one by one, so that each member can be changed alone."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

from raycap.steps.core.combiner import Ensemble
from raycap.steps.core.contract import Node
from raycap.steps.core.training import TrainingStep
from raycap.steps.images.split import Split


class Unrolled:
    """`steps` is the job's block of that name, in which the member `tagger[2]` is the step `tagger-2`."""

    def __init__(self, written: Mapping[str, Any], nodes: Iterable[Node]) -> None:
        self._taken = set(written)
        self.names = {
            node: self.free_name(node.name.replace("[", "-").rstrip("]")) if "[" in node.name else node.name
            for node in nodes
        }
        self.steps = {name: self._step(node, written[node.step_name]) for node, name in self.names.items()}

    def free_name(self, wanted: str) -> str:
        while wanted in self._taken:
            wanted += "_"
        self._taken.add(wanted)
        return wanted

    def _step(self, node: Node, written: Mapping[str, Any]) -> dict[str, Any]:
        step = deepcopy(dict(written))
        if isinstance(node.step, TrainingStep | Split) and step.pop("repeat", 1) > 1:
            if isinstance(node.step, Split):
                step["seed"] = node.step.seed
            else:
                step["train"] = step.get("train", {}) | {"seed": node.step.train.seed}
        for field, _, link in node.step.links():
            *parents, last = field.split(".")
            block = step[parents[0]] if parents else step
            names = [self.names[each] for each in node.inputs[field]]
            block[last] = names[0] if isinstance(link, str) else names
        if isinstance(node.step, Ensemble) and node.step.weights:
            step["weights"] = dict(zip(step["of"], node.step.weights_of(node), strict=True))
        return step
