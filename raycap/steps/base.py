"""What a step is, and a step's place in a job."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from raycap.corpus.tables import Task
from raycap.engine.resources import Resources, Work
from raycap.pretrained import Source
from raycap.settings import SPEED_ONLY, Settings, Unhashed
from raycap.store.results import Result
from raycap.store.shards import Shard

if TYPE_CHECKING:
    from raycap.steps.context import Context

Product = Literal[
    "pixels",
    "embeddings",
    "tokens",
    "tagger",
    "scores",
    "concepts",
    "instructblip",
    "captioner",
    "captions",
    "metrics",
]
Facts = dict[str, Any]


class Input(Unhashed):
    """Marks a field that names earlier steps. Their fingerprints count, and their names do not."""

    def __init__(self, *products: Product) -> None:
        self.products = products


class Model(Unhashed):
    """Marks a field that names a pretrained model. Its commit or content counts, and its place does not."""


class Step(Settings):
    """A step has a `fit`, an `apply`, or both.

    `fit` runs once, and may learn from the labels of the splits that it declares. `apply` gives one row
    for each image of any split, and sees no labels. Each has its own stored results, so a finished run
    can be applied to new images, and test labels never reach a model.
    """

    kind: ClassVar[str]
    yields: ClassVar[Product]
    version: ClassVar[int] = 1
    """Raise it whenever the same settings would give another result."""
    learns: ClassVar[Task | None] = None
    """The labels that `fit` reads."""

    use: Annotated[str, SPEED_ONLY]

    def fit(self, context: Context) -> Facts:
        """Write files to `context.node.fit`, and return what its record should say."""
        raise NotImplementedError

    def apply(self, context: Context, splits: Sequence[str]) -> dict[str, Facts]:
        """Write each split's shards, and return what each split's record should say."""
        raise NotImplementedError

    @property
    def fits(self) -> bool:
        return type(self).fit is not Step.fit

    @property
    def applies(self) -> bool:
        return type(self).apply is not Step.apply

    def fit_splits(self) -> tuple[str, ...]:
        """The splits whose labels and input rows `fit` reads."""
        return ()

    def needs(self) -> tuple[Work, Resources] | None:
        """What it runs on Ray, or None if it runs on the driver."""
        return None

    def check(self, node: Node) -> None:
        """Raise `InputError` if the inputs cannot work together."""

    def members(self) -> Sequence[Self]:
        """The copies that `repeat` asks for."""
        return [self]

    def model_names(self) -> dict[str, str]:
        return {name: getattr(self, name) for name, _ in self._marked(Model)}

    def links(self) -> Iterator[tuple[str, Input, str | list[str]]]:
        """Each input field that is set, with its mark and the step or steps that it names."""
        return ((name, mark, getattr(self, name)) for name, mark in self._marked(Input))

    def _marked(self, kind: type) -> Iterator[tuple[str, Any]]:
        for name, info in type(self).model_fields.items():
            for mark in info.metadata:
                if isinstance(mark, kind) and getattr(self, name) is not None:
                    yield name, mark


class RayStep(Step):
    work: ClassVar[Work]

    resources: Annotated[Resources, SPEED_ONLY] = Resources()

    def needs(self) -> tuple[Work, Resources] | None:
        return self.work, self.resources


@dataclass(eq=False)
class Node:
    """A step in one job: its inputs, and where its results are or will be."""

    name: str
    step: Step
    inputs: dict[str, list[Node]]
    models: dict[str, Source] = field(default_factory=dict)
    fitted: Result | None = None
    rows: dict[str, Result] = field(default_factory=dict)
    shard_counts: dict[str, int] = field(default_factory=dict)

    @property
    def fit(self) -> Result:
        if self.fitted is None:
            raise AttributeError(f"{self.name} fits nothing")
        return self.fitted

    @property
    def parents(self) -> list[Node]:
        return [parent for group in self.inputs.values() for parent in group]

    def input(self, name: str) -> Node:
        return self.inputs[name][0]

    def shards(self, split: str) -> list[Shard]:
        is_text = self.step.yields in ("concepts", "captions")
        return [Shard(self.rows[split], number, is_text) for number in range(self.shard_counts[split])]

    def lineage(self) -> list[Node]:
        """This node and all that it depends on, each after its own inputs."""
        found: dict[Node, None] = {}

        def visit(node: Node) -> None:
            if node not in found:
                for parent in node.parents:
                    visit(parent)
                found[node] = None

        visit(self)
        return list(found)
