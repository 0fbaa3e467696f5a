"""The short way to write a step: one method, from a batch of its inputs to a row for each image."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from raycap.corpus.tables.concept_cells import CUI
from raycap.corpus.tables.matrices import require_distinct
from raycap.engine.resources import Placement, Resources, Work
from raycap.errors import InputError, suggest
from raycap.plugins.loading import blamed_on
from raycap.pretrained import Source
from raycap.retrieval.neighbours import neighbours_in
from raycap.steps.core.contract import Facts, Input, Node
from raycap.steps.core.inference import InferenceStep, worker_device
from raycap.steps.core.stage import Compute, Site, Stage

if TYPE_CHECKING:
    import torch

Pixels = Annotated[str, Input("pixels")]
Embeddings = Annotated[str, Input("embeddings")]
Scores = Annotated[str, Input("scores")]
Concepts = Annotated[str, Input("concepts")]
Captions = Annotated[str, Input("captions")]
Neighbours = Annotated[str, Input("neighbours")]

_YIELDS = ("pixels", "embeddings", "scores", "concepts", "captions")
_CPU_BATCH = 16


@dataclass(frozen=True)
class Worker:
    """What `RowStep.load` is given."""

    device: "torch.device"
    dtype: "torch.dtype"
    models: Mapping[str, Source]
    """For each field that is marked `Model`, its `name` and `revision`."""


@dataclass(frozen=True)
class Batch:
    """Some images. `batch["field"]` has that input's rows for them, in the order of `ids`."""

    ids: list[str]
    inputs: Mapping[str, Any]
    columns: Mapping[str, Any]
    """For each input of scores, the concept of each column."""
    model: Any = None
    """What `load` returned."""

    def __getitem__(self, field: str) -> Any:
        return self.inputs[field]


class RowStep(InferenceStep):
    """Set `yields`, declare the inputs and settings as fields, and write `compute`."""

    def compute(self, batch: Batch) -> Any:
        """A row for each image: a caption or a list of them, a list of concepts, or a row of an array."""
        raise NotImplementedError

    def load(self, worker: Worker) -> Any:
        """A step that has this method runs on actors, each of which calls it once."""

    def __setattr__(self, name: str, value: Any) -> None:
        raise InputError(
            f"{self.use} sets self.{name}, and a step holds only its settings. Return what you need from "
            "`load`, and read it as `batch.model`."
        )

    def vocabulary(self) -> Sequence[str] | None:
        """For a step that yields scores, the concept of each column. By default, those of its input."""
        return None

    @property
    def _loads(self) -> bool:
        return type(self).load is not RowStep.load

    def needs(self) -> tuple[Work, Resources]:
        return "inference" if self._loads else "tasks", self.resources

    def check(self, node: Node) -> None:
        super().check(node)
        if self.yields not in _YIELDS:
            raise InputError(f"a RowStep yields one of {', '.join(_YIELDS)}, not {self.yields}")
        if type(self).compute is RowStep.compute:
            raise InputError(f"{self.use} needs a method `compute`")
        if not node.inputs:
            raise InputError(f"{self.use} reads nothing. Give it an input, such as `images: Pixels`")
        for parent in node.parents:
            if not parent.step.applies or parent.step.yields == "tokens":
                raise InputError(f"a RowStep reads rows, and '{parent.name}' yields {parent.step.yields}")
        reads_it = any(parent.step.yields == self.yields for parent in node.parents)
        if self.yields == "scores" and not reads_it and self.vocabulary() is None:
            raise InputError(f"{self.use} yields scores, so it needs a method `vocabulary`")
        if self.yields == "pixels" and not reads_it:
            raise InputError(f"{self.use} yields pixels, so it needs pixels as an input")

    def stage(self, site: Site) -> Stage:
        node, placement = site.node, site.placement
        columns = {each: site.vocabulary(each) for each in node.parents if each.step.yields == "scores"}
        named = frozenset(site.named_labels)
        facts: Facts = {}
        if self.yields == "scores":
            own = self.vocabulary()
            given = next(iter(columns.values())) if own is None else own
            facts["vocabulary"] = _concepts(self.use, given, named)
            require_distinct(facts["vocabulary"], "concepts", f"The vocabulary of {self.use}")
        elif self.yields == "embeddings":
            rounded = any(site.facts(each).get("bf16") for each in node.parents)
            facts["bf16"] = rounded or (self._loads and self.may_be_bf16(placement))
        elif self.yields == "pixels":
            facts["rejects"] = {}
        build = partial(
            self._build, node, placement, [columns.get(each) for each in node.parents], facts, named
        )
        size = self.batch(placement, _CPU_BATCH) if self._loads else None
        return Stage(node.parents, build, size, facts)

    def _build(
        self, node: Node, placement: Placement, columns: list[Any], facts: Facts, named: Collection[str]
    ) -> Compute:
        model = None
        if self._loads:
            device = worker_device(placement, self.precision)
            with blamed_on(self.use):
                model = self.load(Worker(device.where, device.dtype, node.models))

        def by_field(values: Sequence[Any]) -> dict[str, Any]:
            """A field that lists several steps gets a list."""
            each = iter(values)
            return {
                field: next(each) if isinstance(link, str) else [next(each) for _ in node.inputs[field]]
                for field, _, link in self.links()
            }

        def compute(ids: list[str], *stored: Any) -> Any:
            inputs = dict(zip((each.step.yields for each in node.parents), stored, strict=True))
            values = [
                _opened(each.step.yields, rows) for each, rows in zip(node.parents, stored, strict=True)
            ]
            with blamed_on(self.use):
                rows = self.compute(Batch(ids, by_field(values), by_field(columns), model))
            if not hasattr(rows, "__len__") or isinstance(rows, str | Mapping) or len(rows) != len(ids):
                raise InputError(
                    f"{self.use} must return a row for each of its {len(ids)} images, not {rows!r:.80}."
                )
            if self.yields in ("captions", "concepts"):
                return [self._texts(row, named) for row in rows]
            return self._array(rows, inputs.get("pixels"), facts)

        return compute

    def _texts(self, row: Any, named: Collection[str]) -> list[str]:
        texts = [row] if isinstance(row, str) else row
        if not isinstance(texts, list | tuple | np.ndarray) or not all(
            isinstance(each, str) for each in texts
        ):
            raise InputError(f"{self.use} must give each image a string or a list of them, not {row!r:.80}.")
        return _concepts(self.use, texts, named) if self.yields == "concepts" else list(map(str, texts))

    def _array(self, rows: Any, pixels: np.ndarray | None, facts: Facts) -> np.ndarray:
        if hasattr(rows, "detach"):
            rows = (rows.float() if rows.is_floating_point() else rows).detach().cpu()
        with blamed_on(f"Making an array of what {self.use} returned", InputError):
            array = np.asarray(rows, None if self.yields == "pixels" else np.float32)
        if self.yields == "pixels" and pixels is not None:
            sound, wanted = (array.shape, array.dtype) == (pixels.shape, np.uint8), f"uint8 {pixels.shape}"
        else:
            width = len(facts["vocabulary"]) if self.yields == "scores" else array.shape[-1]
            sound = array.shape[1:] == (width,) and bool(np.isfinite(array).all())
            wanted = f"finite numbers, {width if self.yields == 'scores' else 'a vector'} for each image"
        if not sound:
            raise InputError(f"{self.use} must return {wanted}. It returned {array.dtype} {array.shape}.")
        return array


def _opened(product: str, rows: Any) -> Any:
    """A copy, which the user's code may change. Other steps and the writers read the same rows."""
    if isinstance(rows, np.ndarray):
        return rows.copy()
    return list(map(neighbours_in if product == "neighbours" else list, rows))


def _concepts(step: str, names: Any, named: Collection[str]) -> list[str]:
    if wrong := [name for name in names if name not in named and not CUI.fullmatch(name)]:
        wanted = (
            f"a label of the corpus. {suggest(wrong[0], named)}" if named else "a CUI: C and then digits."
        )
        raise InputError(f"{step} gave the concept {wrong[0]!r:.40}, which is not {wanted}")
    return list(map(str, names))
