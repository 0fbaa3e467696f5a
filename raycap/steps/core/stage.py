"""What a step that works image by image hands to the pipeline, which decides where and how it runs."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from raycap.corpus.images.decode import Fit
from raycap.corpus.images.views import Unit
from raycap.engine.resources import Placement
from raycap.steps.core.contract import Facts, Node, RayStep
from raycap.store.folder import Folder
from raycap.turns import Turns

Compute = Callable[..., Any]
"""Takes a batch's IDs and then each input's values. Returns a list, an array or a tensor: a row for each ID.

It must not change its inputs, which other stages read too. A tensor may still be on its way.
The pipeline waits for it on another thread, and starts the next batch.
"""


class BatchSize(NamedTuple):
    first: int
    most: int
    """On a GPU, batches grow to this as far as the memory that the first one left free allows."""


class Outcome(NamedTuple):
    """A row of a stage that may fail on some images."""

    row: list[str]
    failure: str | None = None
    """Why the row holds only a stand-in."""
    tried: bool = True
    """A row that needed no work says nothing of how well the work goes."""


@dataclass(frozen=True)
class Stage:
    inputs: Sequence[Node]
    load: Callable[[], Compute]
    """Runs once on each worker."""
    batch: BatchSize | None = None
    """Without it, a batch is a shard."""
    facts: Facts = field(default_factory=dict)
    """What the record of its rows says, such as the `vocabulary` of scores."""
    takes_tensors: bool = False
    """Whether an input may come as a tensor that is on the device already. `Device.put` takes either."""
    threaded: bool = False
    """Whether threads can share it, and spend most of their time outside Python's interpreter lock."""
    reads_files: bool = False
    """Whether `compute` gets a last argument: for each ID, a function that gives its file's content."""
    reads_patients: bool = False
    """Whether it gets one more: for each ID, the digests of its patient, or else an empty text."""
    reads_text: tuple[str, ...] = ()
    """The step's `text_fields`. If there are any, it gets a last one: for each ID, its text in each."""
    max_failures: float | None = None
    """If it is set, each row is an `Outcome`, and this share of a split's rows may fail."""


@dataclass(frozen=True)
class Feed:
    """The stage that turns image files into pixels. It runs on a worker's readers, ahead of the models."""

    row: Callable[[Sequence[Any], Callable[[Any], bytes], int | None], np.ndarray]
    """From an ID's files, a way to read one, and the slots, to pixels of one channel or three."""
    slots: Callable[[Unit], int | None]
    """From what the IDs stand for, to the number of images in a row, or None for a single one."""
    size: int
    fit: Fit | None
    """How a plain JPEG file is made square, if a GPU may do that in place of `row`."""


@dataclass(frozen=True)
class Site:
    """Where a stage is about to run. It has no labels, and may have no corpus and no store."""

    node: Node
    placement: Placement
    facts: Callable[[Node], Facts]
    """Of an input's rows, whether they are stored or are about to be computed."""
    images: int = 0
    """How many it will be given, if that is known."""
    named_labels: Collection[str] = ()
    store: Folder | None = None
    say: Callable[[str], None] = lambda line: None
    is_trial: bool = False
    """Whether this process may be given the same images again, by a sweep's next trial."""
    turns: Turns | None = None
    """In a server, whose calls come on several threads. A stage may then give way while it works."""

    @property
    def images_a_worker(self) -> int:
        return self.images // max(1, self.placement.workers)

    def vocabulary(self, scores: Node) -> list[str]:
        """The concept of each column."""
        return list(self.facts(scores)["vocabulary"])


class StagedStep(RayStep):
    """A step in which each image's row follows from that image alone, and from what was fitted.

    Its rows are kept when other images are added, changed or removed, and `raycap.load` can run it.
    """

    follows: ClassVar[bool] = False
    """Whether it is so light that it can run in the worker of the step before it, on any thread."""
    rides: ClassVar[bool] = False
    """Whether it is so light that it waits for another step that reads its input, and runs beside it."""
    shares: ClassVar[str | None] = None
    """An input field. Steps of one kind that name the same step there run together, as an ensemble does."""

    def stage(self, site: Site) -> Stage | Feed:
        """Runs on the driver, after `fit`."""
        raise NotImplementedError

    @property
    def applies(self) -> bool:
        return True

    @property
    def stands_aside(self) -> bool:
        """Whether it has no rows of its own, because the steps after it do its work."""
        return False

    @property
    def streams(self) -> bool:
        """Whether it can run in one pipeline with other steps, so that its inputs need not be stored."""
        return not self.stands_aside


def streams(node: Node) -> bool:
    return isinstance(node.step, StagedStep) and node.step.streams and not feeds(node)


def follows(node: Node) -> bool:
    return isinstance(node.step, StagedStep) and node.step.follows


def rides(node: Node) -> bool:
    return isinstance(node.step, StagedStep) and node.step.rides


def feeds(node: Node) -> bool:
    """Whether its stage is a `Feed`."""
    return isinstance(node.step, StagedStep) and node.step.yields == "pixels" and not node.inputs
