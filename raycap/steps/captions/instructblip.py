"""The InstructBLIP model that a job starts from: published, assembled from parts, or tiny and random."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from raycap.captions.settings import DEFAULT_MODEL, DEFAULT_PROMPT, QFormer
from raycap.engine.resources import Placement
from raycap.models import kinds
from raycap.pretrained import Source
from raycap.sizing import memory, shapes
from raycap.sizing.memory import Estimate, Memory
from raycap.sizing.shapes import Assembly, Weights
from raycap.sizing.sizes import Sizes
from raycap.steps.captions.vlm import Vlm
from raycap.steps.core.contract import Context, Facts, Model, Node, Product, Step
from raycap.steps.images.decode import decoder_of
from raycap.store.folder import Folder


class InstructBlip(Step):
    """A published InstructBLIP checkpoint, for a captioner to start from."""

    kind = "instructblip"
    yields = "instructblip"

    model: Annotated[str, Model(kinds.INSTRUCTBLIP)] = DEFAULT_MODEL
    """An InstructBLIP checkpoint: a hub name or a folder."""

    def fit(self, context: Context) -> Facts:
        source = context.node.models["model"]
        return {"model": source.name, "revision": source.revision}


class _Built(Step):
    """Builds a model on the driver, and stores it as a transformers folder."""

    yields: ClassVar[Product] = "instructblip"

    seed: int = Field(0, ge=0)
    """Seeds the weights that start at random."""

    def still_reads(self, name: str) -> bool:
        return False

    def _store(self, context: Context, save: Callable[[Path], None]) -> Facts:
        import torch
        from transformers.utils import logging

        logging.disable_progress_bar()
        with TemporaryDirectory() as folder, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            save(Path(folder))
            _model_folder(context.node).upload(Path(folder))
        return {}

    def estimate(self, node: Node, placement: Placement, sizes: Sizes) -> Estimate:
        model = shapes.blip(self.assembly(node, sizes))
        total = model.captioner.weights.total + model.tower_weights
        return memory.process(placement) + Estimate(
            Memory(4 * total, 4 * total), disk=4 * total, weights=Weights(total)
        )

    def assembly(self, node: Node, sizes: Sizes) -> Assembly:
        raise NotImplementedError


class AssembleInstructBlip(_Built):
    """A new InstructBLIP, from a pretrained vision encoder and language model, and an untrained Q-Former."""

    kind = "assemble_instructblip"

    vision: Annotated[str, Model(kinds.VIT)] = "facebook/dinov2-small"
    """A pretrained ViT or DINOv2 for the vision tower: a hub name or a folder."""
    language: Annotated[str, Model(kinds.LANGUAGE)] = "google/flan-t5-small"
    """A pretrained language model: a hub name or a folder."""
    size: int = Field(224, ge=16, le=2048)
    """The side of the images that the tower takes. It must be a multiple of the tower's patch."""
    qformer: QFormer = QFormer()
    """The size of the new Q-Former."""

    def fit(self, context: Context) -> Facts:
        from raycap.captions.instructblip.assemble import assemble

        models = context.node.models
        return self._store(
            context, partial(assemble, models["vision"], models["language"], self.qformer, self.size)
        )

    def assembly(self, node: Node, sizes: Sizes) -> Assembly:
        return Assembly(
            sizes.model(node.name, "vision"), sizes.model(node.name, "language"), self.qformer, self.size
        )


class TinyInstructBlip(_Built):
    """A tiny InstructBLIP with random weights, for the demo and for trying a job out."""

    kind = "tiny_instructblip"
    learns = "captions"

    language: Literal["t5", "llama"] = "t5"
    """The architecture of the language model."""
    width: int = Field(64, ge=16, multiple_of=8)
    """The hidden size of every part."""
    size: int = Field(64, ge=16, multiple_of=8)
    """The side of the images that the tower takes."""

    def fit_splits(self) -> tuple[str, ...]:
        return ("train",)

    def fit(self, context: Context) -> Facts:
        from raycap.captions.instructblip.tiny import save_tiny

        texts = [DEFAULT_PROMPT, *context.corpus.labels("train", "captions").values()]
        return self._store(context, partial(save_tiny, texts, self.language, self.width, self.size))

    def assembly(self, node: Node, sizes: Sizes) -> Assembly:
        return Assembly(None, self.language, QFormer(head_width=self.width // QFormer().heads), self.size)


def _model_folder(node: Node) -> Folder:
    return node.fit / "model"


@contextmanager
def source_of(node: Node) -> Iterator[Source]:
    """Where transformers can load the model of any of these steps from, or of `vlm`."""
    if isinstance(node.step, InstructBlip | Vlm):
        yield node.models["model"]
        return
    with _model_folder(node).on_disk() as folder:
        yield Source(str(folder))


def captioning_sizes(tokens: Node, sizes: Sizes, *recipe: Any) -> shapes.Captioning:
    if isinstance((base := tokens.input("model")).step, Vlm):
        return shapes.vlm(sizes.model(base.name), base.step, decoder_of(tokens.input("images")).size, *recipe)
    return shapes.blip(
        base.step.assembly(base, sizes) if isinstance(base.step, _Built) else sizes.model(base.name), *recipe
    )
