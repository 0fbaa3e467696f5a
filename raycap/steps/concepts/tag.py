"""`tag`: each concept's probability for each image."""

import shutil
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from threading import Lock
from typing import Annotated, Literal, cast

from raycap.engine.resources import Placement
from raycap.errors import InputError
from raycap.settings import SPEED_ONLY
from raycap.steps.concepts.concept_training import ConceptTraining
from raycap.steps.core.contract import Context, Facts, Input, Node, streamed
from raycap.steps.core.row_mapping import Compute, InferenceStep, map_rows, worker_device
from raycap.steps.images.decode import decoder_of
from raycap.store.folder import Folder
from raycap.training.settings import WEIGHTS

# Images for each actor from which compiling, which takes about a minute, saves more than it costs.
COMPILE_FROM_CPU = 15_000
COMPILE_FROM_GPU = 500_000
# The exporter keeps its state in the process.
_ONE_EXPORT = Lock()
_GRAPH_VERSION = 2


class Tag(InferenceStep):
    kind = "tag"
    yields = "scores"

    model: Annotated[str, Input("tagger")]
    """The step that trained the tagger or the probe."""
    images: Annotated[str, Input("pixels", "embeddings")]
    """The step that gives its input: pixels for a CNN tagger, and embeddings for a probe."""
    compile: Annotated[bool | Literal["auto"], SPEED_ONLY] = "auto"
    """Whether to use torch.compile. `auto` runs a CNN on ONNX Runtime on CPUs, and otherwise compiles it for
    a long run."""

    def check(self, node: Node) -> None:
        tagger, given = node.input("model"), node.input("images")
        own = tagger.input(cast(ConceptTraining, tagger.step).rows_field)
        if given is not own and "embeddings" in (given.step.yields, own.step.yields):
            raise InputError(f"'{tagger.name}' was trained on '{own.name}', and cannot read '{given.name}'")

    def shares(self, node: Node) -> tuple[str, Node]:
        return self.kind, node.input("images")

    @streamed
    def apply(self, context: Context, splits: Sequence[str]) -> dict[str, Facts]:
        tagger, placement = context.node.input("model"), context.placement
        is_cnn = context.node.input("images").step.yields == "pixels"
        batch = min(self.batch(placement, 8 if is_cnn else 128), context.shard_size)
        images = sum(len(context.corpus.splits[split].ids) for split in splits) if is_cnn else 0
        build: Callable[[], Compute] = partial(
            self._load, tagger, placement, batch, images // placement.workers
        )
        if graph := is_cnn and self._graph(context):
            build, batch = partial(_on_onnx, graph, placement.threads), self.batch_size or context.shard_size
        facts = {"vocabulary": tagger.fit.facts["vocabulary"]}
        return map_rows(context, splits, [context.node.input("images")], build, batch, facts, bool(graph))

    def _graph(self, context: Context) -> bytes | None:
        """The tagger for ONNX Runtime, where that serves. The driver exports it, once for all actors."""
        tagger, pixels = context.node.input("model"), decoder_of(context.node.input("images"))
        if self.compile != "auto" or self.precision == "bf16" or context.placement.gpus:
            return None
        # Exporting takes seconds, most of them to import torch, so the graph is kept with the weights.
        start = f"graph-{pixels.size}v{_GRAPH_VERSION}w{zlib.crc32(tagger.fit.read(WEIGHTS)):08x}-"
        for name in tagger.fit.names():
            if name.startswith(start) and name == _name(start, graph := Folder.read(tagger.fit, name)):
                return graph
        exported = self._exported(context, tagger, pixels.size)
        if exported and tagger.fit.parent.address == context.store.address:
            tagger.fit.write(_name(start, exported), exported)
        return exported

    @staticmethod
    def _exported(context: Context, tagger: Node, size: int) -> bytes | None:
        with _ONE_EXPORT:
            import torch

            from raycap.concepts.taggers.onnx_batches import for_batches
            from raycap.concepts.taggers.onnx_export import NotExported, exported

            with torch.random.fork_rng(devices=[]):
                model = cast(ConceptTraining, tagger.step).trained(tagger)
            try:
                return for_batches(exported(model, size))
            except NotExported as reason:
                context.progress.say(
                    f"{context.node.name}: on torch, since ONNX Runtime fails on it: {reason}"
                )
                return None

    def compiles(self, placement: Placement, images: int) -> bool:
        if self.compile != "auto":
            return self.compile
        repays = images >= (COMPILE_FROM_GPU if placement.gpus else COMPILE_FROM_CPU)
        return repays and shutil.which("g++") is not None

    def _load(self, tagger: Node, placement: Placement, batch: int, images: int) -> Compute:
        from raycap.concepts.taggers.multilabel import Scorer

        device, model = (
            worker_device(placement, self.precision),
            cast(ConceptTraining, tagger.step).trained(tagger),
        )
        scorer = Scorer(model, device, batch if self.compiles(placement, images) else None)
        return lambda ids, pixels: scorer.start(pixels)


def _name(start: str, graph: bytes) -> str:
    return f"{start}{zlib.crc32(graph):08x}.onnx"


def _on_onnx(graph: bytes, threads: int) -> Compute:
    from raycap.concepts.taggers.onnx_scorer import OnnxScorer

    scorer = OnnxScorer(graph, threads)
    return lambda ids, pixels: scorer(pixels)
