"""Several steps as one pipeline, in which rows pass from each stage to the next in memory."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

from raycap.engine.resources import Placement
from raycap.pipeline.batching import Batcher, inputs_of
from raycap.pipeline.failures import Budget
from raycap.pipeline.lots import Lot
from raycap.pretrained import Source
from raycap.steps.core.contract import Facts, Node
from raycap.steps.core.stage import Feed, Site, Stage, StagedStep, follows, rides
from raycap.store.folder import Folder


@dataclass
class Pipeline:
    """It holds no model and no image, so it can be sent to any worker."""

    placement: Placement
    feeds: dict[Node, Feed] = field(default_factory=dict)
    stages: dict[Node, Stage] = field(default_factory=dict)
    """Each after its inputs."""
    kept: Collection[tuple[Node, str]] = ()
    """The rows that are stored, by step and split. The others only pass."""
    budgets: dict[Node, Budget] = field(default_factory=dict)
    corpus: str = ""
    """The address of the image files."""
    listed_on: str = ""
    """The host that listed them."""
    undigested: Mapping[str, Folder] = field(default_factory=dict)
    """For each split that the driver has not read, where the workers leave the digests of its images."""
    ahead: Sequence[Source] = ()
    """The models of the steps that come next."""
    is_timed: bool = False

    def add(self, node: Node, site: Callable[[Callable[[Node], Facts]], Site], splits: Sequence[str]) -> None:
        """Add each step after its inputs. Those inputs that are not added are stored for `splits`."""

        def facts(of: Node) -> Facts:
            if of in self.stages or of in self.feeds:
                return self.stages[of].facts if of in self.stages else {}
            found = [of.rows[split].facts for split in splits]
            return {**found[0], "bf16": True} if any(each.get("bf16") for each in found) else found[0]

        stage = cast(StagedStep, node.step).stage(site(facts))
        if isinstance(stage, Feed):
            self.feeds[node] = stage
        else:
            self.stages[node] = stage

    @property
    def nodes(self) -> dict[str, Node]:
        """With the inputs that are read from the store."""
        inputs = (each for stage in self.stages.values() for each in stage.inputs)
        return {node.name: node for node in (*inputs, *self.feeds, *self.stages)}

    @property
    def feeds_on_gpu(self) -> set[Node]:
        """Those whose pixels a model takes as they lie on the GPU."""
        stages = [each for node, each in self.stages.items() if self.placement.gpus and not rides(node)]
        return {node for each in stages if each.takes_tensors for node in each.inputs if node in self.feeds}

    @property
    def reads_files(self) -> bool:
        return bool(self.feeds) or any(stage.reads_files for stage in self.stages.values())

    @property
    def reads_patients(self) -> bool:
        return any(stage.reads_patients for stage in self.stages.values())

    @property
    def reads_text(self) -> list[str]:
        return sorted({name for stage in self.stages.values() for name in stage.reads_text})

    @property
    def is_light(self) -> bool:
        """Whether it reads no image and loads no model."""
        return not self.feeds and all(map(follows, self.stages))

    @property
    def is_threaded(self) -> bool:
        """Whether each of several threads can take a shard through all of it."""
        return not self.placement.gpus and all(
            stage.threaded or follows(node) for node, stage in self.stages.items()
        )

    @property
    def may_reuse_models(self) -> bool:
        """Whether the first thing that it loads is asked of `kept`, which drops the models not wanted."""
        return any(each.step.decodes_text or each.step.yields == "metrics" for each in [*self.stages][:1])

    def tail(self) -> list[Node]:
        """The light stages that no model waits for."""
        found: list[Node] = []
        for node in reversed(self.stages):
            readers = (each for each, stage in self.stages.items() if node.name in inputs_of(stage))
            if follows(node) and all(each in found for each in readers):
                found.insert(0, node)
        return found

    def load(self) -> dict[Node, Batcher]:
        # On CPUs a larger batch gains nothing, and batches that keep to a shard give the same bits each time.
        spans, gpus = bool(self.placement.gpus) and not self.is_timed, self.placement.gpus
        return {
            node: Batcher(node, stage, gpus, spans, self.budgets.get(node))
            for node, stage in self.stages.items()
        }


def through(stages: Iterable[Batcher], lots: Iterable[Lot]) -> Iterator[Lot]:
    for stage in stages:
        lots = stage.through(lots)
    return iter(lots)
