"""Chains the row functions of a run's steps, so that rows pass from one to the next in memory."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from raycap.corpus.corpus import Corpus, Split
from raycap.corpus.layouts.discover import NEW
from raycap.engine.cluster.runtime import Runtime
from raycap.engine.resources import Placement
from raycap.errors import InputError
from raycap.progress import Progress
from raycap.steps.core.batching import Batches
from raycap.steps.core.contract import Context, Node, Stage
from raycap.steps.core.runners import Runner
from raycap.steps.images.decode import Decode
from raycap.store.folder import Folder
from raycap.store.results import Result
from raycap.store.shards import Rows

T = TypeVar("T")

_NOWHERE = "memory://raycap"


class _NotInMemory(Exception):
    pass


class _Sharing(Runner):
    """Steps that ask for the same model get one copy of it."""

    def __init__(self) -> None:
        self.models: dict[Hashable, Any] = {}

    def map(self, *work: Any, **options: Any) -> None:
        raise _NotInMemory

    def kept(self, key: Hashable, load: Callable[[], T]) -> T:
        if key not in self.models:
            self.models[key] = load()
        model: T = self.models[key]
        return model


class _Forgetful(Folder):
    """A store that keeps nothing, such as what an endpoint said of a user's image."""

    def __truediv__(self, name: str) -> Folder:
        return self

    def write(self, name: str, content: bytes) -> None:
        pass


class Chain:
    """Loads the models of the `targets` and of all that they read. The nodes must be pinned."""

    def __init__(
        self,
        targets: Sequence[Node],
        placement: Callable[[Node], Placement],
        shard_size: int,
        names: dict[str, str],
    ) -> None:
        corpus, store, runner = (
            Corpus("", None, {NEW: Split([], {})}, names),
            _Forgetful(_NOWHERE),
            _Sharing(),
        )
        self.decoders: dict[Node, Decode] = {}
        stages: dict[Node, Stage] = {}
        runtime, quiet = Runtime(), Progress(shown=False)
        for node in dict.fromkeys(each for target in targets for each in target.lineage()):
            node.rows[NEW], node.shard_counts[NEW] = Result(f"{_NOWHERE}/{node.name}"), 0
            if isinstance(node.step, Decode):
                self.decoders[node], node.rows[NEW].facts = node.step, {}
            elif node.step.applies:
                handed: list[Stage] = []
                parts = node, corpus, shard_size, placement(node), store, runtime, quiet
                _apply(Context(*parts, runner=runner, on_stage=handed.append))
                stages |= {node: handed[0]} if handed else {}
        self.stages = {node: stages[node] for node in self._read_by(targets, stages)}
        self.computes = {node: stage.build() for node, stage in self.stages.items()}
        self.batches = {
            node: Batches(node.name, stage.batch_size or shard_size) for node, stage in self.stages.items()
        }

    def _read_by(self, nodes: Iterable[Node], stages: Mapping[Node, Stage]) -> list[Node]:
        """Each after its inputs. A step whose rows only a fit has read is left out, and so is not loaded."""
        found: dict[Node, None] = {}

        def visit(node: Node) -> None:
            if node in found or node in self.decoders:
                return
            if node not in stages:
                raise _refusal(node)
            for each in stages[node].inputs:
                visit(each)
            found[node] = None

        for node in nodes:
            visit(node)
        return list(found)

    def rows(
        self, ids: list[str], pixels: Mapping[Node, np.ndarray]
    ) -> tuple[dict[Node, Any], list[list[str]]]:
        """Every step's rows, and for each image what went wrong on the way."""
        rows: dict[Node, Any] = dict(pixels)
        failures: list[list[str]] = [[] for _ in ids]
        for node, stage in self.stages.items():
            inputs = [Rows(ids, rows[each]) for each in stage.inputs]
            parts = [part for _, part in self.batches[node].map(self.computes[node], inputs)]
            rows[node] = list(chain(*parts)) if node.has_text else np.concatenate(parts)
            for place, outcome in enumerate(rows[node]) if stage.fallible else ():
                rows[node][place] = outcome.row
                failures[place] += [f"{node.name} failed: {outcome.failure}"] * bool(outcome.failure)
        return rows, failures


def _apply(context: Context) -> None:
    node = context.node
    if node.step.reveals:
        raise InputError(f"'{node.name}' reads the gold labels, which new images do not have.")
    try:
        node.rows[NEW].facts = node.step.apply(context, [NEW])[NEW]
    except _NotInMemory:
        raise _refusal(node) from None


def _refusal(node: Node) -> InputError:
    return InputError(
        f"'{node.name}' ({node.step.use}) does not compute its rows from an image, so the run cannot be "
        "loaded. `raycap predict` applies it to images whose IDs it knows."
    )
