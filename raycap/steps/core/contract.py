"""Defines what a step is, what it is handed when it runs, and its place in a job."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from os import PathLike
from threading import Event
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Protocol, Self, cast

from raycap.corpus.corpus import Corpus
from raycap.corpus.tables.labels import Task
from raycap.engine.cluster.runtime import Runtime
from raycap.engine.failures import Cancelled
from raycap.engine.resources import Placement, Resources, Work
from raycap.models.kinds import ModelKind
from raycap.plugins.names import is_reference
from raycap.pretrained import Source
from raycap.progress import Meter, Progress
from raycap.settings import SPEED_ONLY, Settings, Unhashed, marks_of
from raycap.sizing.memory import Estimate
from raycap.sizing.sizes import Sizes
from raycap.steps.core.corrections import Correction
from raycap.stopwatch import Lap
from raycap.store.folder import Folder
from raycap.store.results import Result
from raycap.store.shards import Shard, read_all

if TYPE_CHECKING:
    from raycap.steps.core.stage import Stage

Product = Literal[
    "pixels",
    "split",
    "vectors",
    "sequence_tagger",
    "embeddings",
    "thumbnails",
    "tokens",
    "tagger",
    "scores",
    "concepts",
    "instructblip",
    "vlm",
    "captioner",
    "rewriter",
    "statistics",
    "neighbours",
    "captions",
    "explanations",
    "probabilities",
    "textures",
    "metrics",
]
_TEXT: tuple[Product, ...] = ("concepts", "neighbours", "captions", "explanations", "probabilities")
Facts = dict[str, Any]
OnEpoch = Callable[[int, float], None]


class Input(Unhashed):
    """Marks a field that names earlier steps. Their fingerprints count, and their names do not."""

    def __init__(self, *products: Product) -> None:
        self.products = products


class Model(Unhashed):
    """Marks a field that names a pretrained model. Its commit or content counts, and its place does not."""

    def __init__(self, kind: ModelKind | None = None) -> None:
        self.kind = kind


class File(Unhashed):
    """Marks a field that names the user's files. Their content counts, and their place does not."""


class Step(Settings):
    """A step has a `fit`, gives rows, or both.

    `fit` runs once, and may learn from the labels of the splits that it declares. A step that gives a row
    for each image sees no labels while it does: a `StagedStep` works image by image, and any other has an
    `apply` for whole splits. Fits and rows are stored apart, so a finished run can be applied to new images,
    and test labels never reach a model.
    """

    kind: ClassVar[str]
    yields: ClassVar[Product]
    version: ClassVar[int] = 1
    """Raise it whenever the same settings would give another result."""
    corrections: ClassVar[tuple[Correction, ...]] = ()
    """In place of a new version, for a mended fault that made only some results wrong. Oldest first."""
    learns: ClassVar[Task | None] = None
    """The labels that `fit` reads."""
    reveals: ClassVar[Task | None] = None
    """The labels that `apply` reads. Whatever is built on such a step is a ceiling, and is marked so."""

    splits: ClassVar[tuple[str, ...] | None] = None
    """The splits that it is applied to when no other step uses it. By default, all."""

    decodes_text: ClassVar[bool] = False
    """Whether it writes text with a model that a sweep's process can keep from one trial to the next."""
    searches: ClassVar[bool] = False
    """Whether its `fit` may run a search of its own on Ray."""
    avoids_own_patient: ClassVar[bool] = False
    """Whether an image's row comes from labelled images, of which none may be its own patient's."""
    is_baseline: ClassVar[bool] = False
    """Whether it ignores the image, and so is submitted only if nothing else can be."""

    use: Annotated[str, SPEED_ONLY]
    """The kind of step, or `module:Name` for one of your own."""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        # A kind names results' folders. A class of the user's gets its own name, unless it sets one.
        if not cls.__module__.startswith("raycap.") and "kind" not in vars(cls):
            cls.kind = re.sub(
                r"[^a-z0-9_]", "_", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
            )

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

    def fit_ignores(self) -> tuple[str, ...]:
        """The inputs whose rows only `apply` reads."""
        return ()

    def fit_reaches(self, node: Node) -> Sequence[Node]:
        """The steps behind its inputs whose rows `fit` reads too."""
        return ()

    def memorises(self) -> tuple[str, ...]:
        """Validation splits that it fits so closely that nothing built on it can be scored there."""
        return ()

    def also_reads(self, corpus: Corpus) -> Any:
        """Anything else of the corpus that `fit` depends on, in a form that JSON can hold."""
        return None

    def rows_also_read(self, node: Node, corpus: Corpus, split: str) -> Any:
        """The same for `apply` on one split."""
        return None

    def text_fields(self, node: Node) -> tuple[str, ...]:
        """Its prompt's placeholders that each image's own text fills, in its `fit` and in its rows."""
        return ()

    def labels_read(self, node: Node) -> Task | None:
        """The labels that `apply` reads, whether to reveal them or to score against them."""
        return self.reveals

    def may_import_torch(self) -> bool:
        """Asked of a step that runs on the driver, where two threads cannot safely do that at once."""
        return True

    def most_workers(self) -> int | None:
        """How many it can give work to, if that is limited."""
        return None

    def calls_endpoint(self) -> bool:
        return False

    def needs(self) -> tuple[Work, Resources] | None:
        """What it runs on Ray, or None if it runs on the driver."""
        return None

    def helpers(self) -> Resources | None:
        """Inference actors that run beside its workers."""
        return None

    def check(self, node: Node) -> None:
        """Raise `InputError` if the inputs cannot work together."""

    def model_faults(self, models: Mapping[str, Source]) -> list[str]:
        """For a dry run, what keeps it from loading these models, which go by their settings' names."""
        kinds = self.model_kinds(models).items()
        return [fault for name, kind in kinds if (fault := kind.fault(name, models[name]))]

    def checkpoint_faults(self, models: Mapping[str, Source]) -> list[str]:
        """What its models' files lack. It is asked before any work, and reads no weights."""
        return [
            fault for name, kind in self.model_kinds(models).items() if (fault := kind.gaps(models[name]))
        ]

    def model_kinds(self, models: Mapping[str, Source]) -> dict[str, ModelKind]:
        return {name: mark.kind for name, mark in self._marked(Model) if mark.kind and name in models}

    def estimate(self, node: Node, placement: Placement, sizes: Sizes) -> Estimate | None:
        """One worker's memory, and the step's disk. None if it loads no large model and stores little."""
        return None

    def members(self) -> Sequence[Self]:
        """The copies that `repeat` asks for."""
        return [self]

    def own_code(self) -> dict[str, str]:
        """The `module:Name` of the user's code that applying it runs, by each piece's name in the job."""
        return {self.use: self.use} if is_reference(self.use) else {}

    def training_code(self) -> dict[str, str]:
        """The same for the code that only `fit` runs."""
        return {}

    def model_names(self) -> dict[str, str]:
        return {name: str(getattr(self, name)) for name, _ in self._marked(Model)}

    def still_reads(self, name: str) -> bool:
        """Whether a model, by its field, or a file is needed again once the step has been fitted."""
        return True

    def file_names(self) -> list[str]:
        given = (getattr(self, name) for name, _ in self._marked(File))
        return [
            str(file) for each in given for file in ([each] if isinstance(each, str | PathLike) else each)
        ]

    def links(self) -> Iterator[tuple[str, Input, str | list[str]]]:
        """Each input field that is set, with its mark and the step or steps that it names."""
        return ((name, mark, getattr(self, name)) for name, mark in self._marked(Input))

    def _marked(self, kind: type) -> Iterator[tuple[str, Any]]:
        return (pair for pair in _marks(type(self), kind) if getattr(self, pair[0]) is not None)


@cache
def _marks(step: type[Step], kind: type) -> list[tuple[str, Any]]:
    return [
        (name, mark)
        for name, info in step.model_fields.items()
        for mark in marks_of(info)
        if isinstance(mark, kind)
    ]


class RayStep(Step):
    work: ClassVar[Work]

    resources: Annotated[Resources, SPEED_ONLY] = Resources()
    """The workers that the step runs on. Whatever is left out is chosen to fill the cluster."""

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
    def step_name(self) -> str:
        """Its name in the job file: `tagger` for the member `tagger[2]`."""
        return self.name.partition("[")[0]

    @property
    def keys(self) -> set[str]:
        return {result.name for result in (self.fitted, *self.rows.values()) if result}

    @property
    def parents(self) -> list[Node]:
        return [parent for group in self.inputs.values() for parent in group]

    @property
    def task(self) -> Task:
        """Of a node that yields concepts or captions."""
        return cast(Task, self.step.yields)

    def predictions(self, split: str) -> dict[str, list[str]]:
        """Each image's concepts or captions, best first."""
        return dict(zip(*read_all(self.shards(split)), strict=True))

    def input(self, name: str) -> Node:
        return self.inputs[name][0]

    def vocabulary(self, split: str) -> list[str]:
        """The concept of each column of its scores."""
        return list(self.rows[split].facts["vocabulary"])

    @property
    def has_text(self) -> bool:
        """Whether its rows are lists of strings, and not arrays."""
        return self.step.yields in _TEXT

    def shards(self, split: str) -> list[Shard]:
        return [self.shard(split, number) for number in range(self.shard_counts[split])]

    def shard(self, split: str, number: int) -> Shard:
        return Shard(self.rows[split], number, self.has_text)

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


class Workers(Protocol):
    """What a step's `fit` or `apply` can have done for it."""

    def call(self, work: Callable[[], None], placement: Placement) -> None:
        """Run a function on one worker, such as one that reads more than the driver may hold."""

    def train(
        self, work: Callable[..., None], placement: Placement, scratch: str, restarts: int, watch: Any
    ) -> None:
        """Run it on every worker of one process group."""

    def apply(self, context: Context, split: str, stage: Stage) -> Facts:
        """Store a stage's rows as the step's own."""


@dataclass(frozen=True)
class Context:
    node: Node
    corpus: Corpus
    shard_size: int
    placement: Placement
    store: Folder
    runtime: Runtime
    progress: Progress
    runner: Workers
    on_epoch: OnEpoch | None = None
    """Told each epoch's number and validation loss."""
    on_lap: Callable[[Lap], None] | None = None
    """If it is set, the workers time their work."""
    under_way: Event = field(default_factory=Event)
    """Set while the step only waits for its workers, and so imports nothing on the driver."""
    undigested: Mapping[str, Folder] = field(default_factory=dict)
    """For each split that the driver has not read, where the workers leave the digests of its images."""
    is_part: bool = False
    """Whether the splits are only the new images of larger ones, so that a share of them says little."""

    @contextmanager
    def counting(self, total: int) -> Iterator[Meter]:
        """Goes around the wait for the workers, whose progress it shows."""
        with self.progress.meter(self.node.name, total) as meter:
            self.under_way.set()
            try:
                yield meter
            finally:
                self.under_way.clear()

    def shard_ids(self, split: str, number: int) -> list[str]:
        return self.corpus.splits[split].ids[number * self.shard_size : (number + 1) * self.shard_size]

    def stop_if_cancelled(self) -> None:
        if self.runtime.cancelled.is_set():
            raise Cancelled
