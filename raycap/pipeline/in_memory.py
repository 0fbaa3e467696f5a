"""A pipeline with no corpus and no store, for images that a program hands over."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from raycap.engine.kept_models import keeping
from raycap.engine.resources import Placement
from raycap.errors import InputError
from raycap.pipeline.lots import PATIENTS, TEXT, Lot, Work
from raycap.pipeline.pictures import Pictures
from raycap.pipeline.stages import Pipeline, through
from raycap.pipeline.values import on_host
from raycap.steps.core.contract import Node
from raycap.steps.core.stage import Site, StagedStep
from raycap.store.shards import Rows


class InMemory:
    """Loads the models of the `targets` and of all that they read. The nodes must be pinned."""

    def __init__(
        self, targets: Sequence[Node], placement: Callable[[Node], Placement], named_labels: Sequence[str]
    ) -> None:
        self.pipeline = Pipeline(max(map(placement, _needed(targets)), key=lambda each: each.gpus))
        for node in _needed(targets):
            self.pipeline.add(node, partial(Site, node, placement(node), named_labels=named_labels), ())
        with keeping({}):
            self.loaded = self.pipeline.load()

    def lot(
        self,
        pictures: Mapping[Node, Pictures],
        wanted: Sequence[Node],
        patients: Sequence[str] = (),
        text: Sequence[Mapping[str, str]] = (),
    ) -> Lot:
        """`pictures` has the same images for each feed. The lot has the rows of the `wanted` steps."""
        ids = next(iter(pictures.values())).ids
        lot = Lot(Work("", 0, len(ids), tuple(node.name for node in self.loaded)))
        lot.rows[PATIENTS] = Rows(ids, list(patients))
        lot.rows[TEXT] = Rows(ids, list(text))
        for node, feed in self.pipeline.feeds.items():
            lot.rows[node.name] = Rows(ids, pictures[node].pixels(feed))
        lot = next(through(self.loaded.values(), [lot]))
        lot.rows = {node.name: Rows(ids, on_host(lot.rows[node.name].values)) for node in wanted}
        return lot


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
