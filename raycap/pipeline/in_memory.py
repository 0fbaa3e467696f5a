"""A pipeline with no corpus and no store, for images that a program hands over."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from raycap.corpus.images.views import Unit
from raycap.engine.kept_models import keeping
from raycap.engine.resources import Placement
from raycap.errors import InputError
from raycap.pipeline.lots import PATIENTS, TEXT, Lot, Work
from raycap.pipeline.pictures import Packer, Pictures
from raycap.pipeline.stages import Pipeline, through
from raycap.pipeline.values import on_host
from raycap.steps.core.contract import Node
from raycap.steps.core.stage import Site, StagedStep
from raycap.store.shards import Rows
from raycap.turns import Turns

if TYPE_CHECKING:
    from raycap.pipeline.gpu_decoder import GpuDecoder


class InMemory:
    """Loads the models of the `targets` and of all that they read. The nodes must be pinned."""

    def __init__(
        self,
        targets: Sequence[Node],
        placement: Callable[[Node], Placement],
        named_labels: Sequence[str],
        decodes_on_gpu: bool = False,
        turns: Turns | None = None,
    ) -> None:
        self.pipeline = Pipeline(max(map(placement, _needed(targets)), key=lambda each: each.gpus))
        for node in _needed(targets):
            site = partial(Site, node, placement(node), named_labels=named_labels, turns=turns)
            self.pipeline.add(node, site, ())
        with keeping({}):
            self.loaded = self.pipeline.load()
        self._decoders: dict[Node, GpuDecoder] = {}
        if decodes_on_gpu and (feeds := self.pipeline.feeds_on_gpu):
            from raycap.pipeline import gpu_decoder

            self._decoders = dict.fromkeys(feeds, gpu_decoder.GpuDecoder(gpu_decoder.worker_gpu()))

    def packers(self, unit: Unit) -> dict[Node, Packer]:
        return {
            node: Packer(feed, unit, node in self._decoders and self._decoders[node].is_sound)
            for node, feed in self.pipeline.feeds.items()
        }

    def lot(
        self,
        pictures: Mapping[Node, Pictures],
        unit: Unit,
        patients: Sequence[str],
        text: Sequence[Mapping[str, str]],
    ) -> Lot:
        """`pictures` has the same images for each feed. Any thread may call it, while the models run."""
        ids = next(iter(pictures.values())).ids
        # Each unit stands as a split, since its rows have a shape of their own and no batch may mix two.
        lot = Lot(Work(unit, 0, len(ids), tuple(node.name for node in self.loaded)))
        lot.rows[PATIENTS] = Rows(ids, list(patients))
        lot.rows[TEXT] = Rows(ids, list(text))
        for node, feed in self.pipeline.feeds.items():
            own, gpu = pictures[node], self._decoders.get(node)
            lot.rows[node.name] = Rows(ids, gpu.pixels(own, feed) if gpu else own.pixels(feed))
        return lot

    def computed(self, lots: Iterable[Lot], wanted: Sequence[Node]) -> Iterator[Lot]:
        """The same lots, with only the rows of the `wanted` steps. On a GPU, a batch may span several."""
        for lot in through(self.loaded.values(), lots):
            rows = {node.name: lot.rows[node.name] for node in wanted}
            lot.rows = {name: own._replace(values=on_host(own.values)) for name, own in rows.items()}
            yield lot


def text_needed(targets: Sequence[Node]) -> list[str]:
    """The placeholders that each image must come with."""
    return sorted({name for node in _needed(targets) for name in node.step.text_fields(node)})


def _needed(targets: Sequence[Node]) -> list[Node]:
    """Each after its inputs. A step whose rows only a fit has read is left out, and so is not loaded."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node.step.reveals:
            raise InputError(f"'{node.name}' reads the gold labels, which new images do not have.")
        if not isinstance(node.step, StagedStep):
            raise InputError(
                f"'{node.name}' ({node.step.use}) does not compute its rows from an image, so the run cannot "
                "be loaded. `raycap predict` applies it to images whose IDs it knows."
            )
        for parent in node.parents:
            if parent.step.applies and parent not in found:
                visit(parent)
        if not node.step.stands_aside:
            found[node] = None

    for target in targets:
        visit(target)
    return list(found)
