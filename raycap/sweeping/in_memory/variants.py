"""A configuration's nodes, without validating its whole job."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from pydantic import ValidationError

from raycap.errors import InputError
from raycap.job.graph import Graph, build_graph
from raycap.job.spec.files import locate_setting, overridden
from raycap.job.spec.schema import validate
from raycap.settings import marks_of
from raycap.steps.core.combiner import Combiner
from raycap.steps.core.contract import Input, Node, Step
from raycap.sweeping.space import Values

MOST_NODES = 100_000
"""How many are remembered. Settings that are drawn from a range never come again."""


class _Shape(NamedTuple):
    """A job with its links settled."""

    values: Values
    """A valid configuration that has them."""
    steps: Mapping[str, Any]
    """As a job file has them."""
    nodes: dict[str, Node]
    swept: dict[str, list[Node]]


class Variants:
    """Builds one graph for each way of linking the steps, and validates each step's settings once."""

    def __init__(self, document: Mapping[str, Any], paths: Sequence[str]) -> None:
        self.document, self.keys = document, {path: locate_setting(document, path) for path in paths}
        steps = validate(document).steps
        self.own: dict[str, list[str]] = defaultdict(list)
        # A path that replaces a step, or its kind, leaves nothing known about the others.
        if all(keys[0] == "steps" and keys[2:3] not in ([], ["use"]) for keys in self.keys.values()):
            for path, (_, name, field, *_) in self.keys.items():
                if isinstance(steps[name], Combiner) and not _is_link(steps[name], field):
                    self.own[name].append(path)
        self.linking = [path for path in paths if not any(path in own for own in self.own.values())]
        self._settings_of = {name: itemgetter(*own) for name, own in self.own.items()}
        self._kept: dict[Any, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}}

    def nodes(self, values: Values) -> dict[str, Node]:
        """The same settings give the same node. Of its inputs, only the names are this configuration's.

        Raises what a run of the job would.
        """
        if len(self._kept) > MOST_NODES:
            self._kept.clear()
        kept, key = self._kept, repr([values[path] for path in self.linking])
        if (shape := kept.get(key)) is None:
            shape = kept[key] = self._shape(values)
        nodes = dict(shape.nodes)
        for name, settings_of in self._settings_of.items():
            if (varied := kept.get(own := (key, name, repr(settings_of(values))))) is None:
                varied = kept[own] = self._varied(shape, name, values)
            if isinstance(varied, str):
                raise InputError(varied)
            nodes |= varied
        return nodes

    def _graph(self, values: Values) -> Graph:
        return build_graph(validate(overridden(self.document, values)), scored=False)

    def _shape(self, values: Values) -> _Shape:
        nodes = self._graph(values).nodes
        steps = overridden(self.document, {path: values[path] for path in self.linking})["steps"]
        swept = {name: [node for node in nodes.values() if node.step_name == name] for name in self.own}
        return _Shape(values, steps, nodes, swept)

    def _varied(self, shape: _Shape, name: str, values: Values) -> dict[str, Node] | str:
        """The step's nodes, or why it cannot have these settings."""
        written, usual = shape.steps[name], shape.swept[name]
        for path in self.own[name]:
            written = _with(written, self.keys[path][2:], values[path])
        try:
            step = type(usual[0].step).model_validate(written)
            nodes = [Node(node.name, step, node.inputs) for node in usual]
            for node in nodes:
                step.check(node)
        except (ValidationError, InputError):
            # A job that has no other fault words this one.
            alone = {path: values[path] for path in self.own[name]}
            try:
                nodes = [self._graph(shape.values | alone).nodes[node.name] for node in usual]
            except InputError as error:
                return str(error)
        return {node.name: node for node in nodes}


def _is_link(step: Step, field: str) -> bool:
    return any(isinstance(mark, Input) for mark in marks_of(type(step).model_fields[field]))


def _with(block: Mapping[str, Any], keys: Sequence[str], value: Any) -> dict[str, Any]:
    return {**block, keys[0]: _with(block.get(keys[0]) or {}, keys[1:], value) if len(keys) > 1 else value}
