"""`tag`: each concept's probability for each image.

Under `compile: auto`, a run is long from 15,000 images for each CPU worker, or 500,000 for each GPU, and
compiling needs `g++`. In `int8`, the step sets its ranges on 64 training images, and warns if rounding moves
the logits far.
"""

import shutil
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from threading import Lock
from typing import Annotated, Literal, cast

import numpy as np

from raycap.engine.resources import Placement
from raycap.errors import InputError
from raycap.models.cpu import has_bf16
from raycap.settings import SPEED_ONLY, Precision
from raycap.sizing import memory
from raycap.sizing.memory import Estimate
from raycap.sizing.shapes import Weights
from raycap.sizing.sizes import Sizes
from raycap.steps.concepts.concept_training import ConceptTraining
from raycap.steps.concepts.train_tagger import CnnTraining, tagger_sizes
from raycap.steps.core.contract import Context, Facts, Input, Node
from raycap.steps.core.inference import Int8Step, worker_device
from raycap.steps.core.precisions import chose
from raycap.steps.core.stage import Compute, Site, Stage
from raycap.steps.images.decode import decoder_of, views_of
from raycap.store.folder import Folder
from raycap.store.shards import Shard
from raycap.training.settings import WEIGHTS

# Images for each actor from which compiling, which takes about a minute, saves more than it costs.
COMPILE_FROM_CPU = 15_000
COMPILE_FROM_GPU = 500_000
# The exporter keeps its state in the process.
_ONE_EXPORT = Lock()
_GRAPH_VERSION = 2
_INT8_GRAPH = "int8.onnx"
_CALIBRATING = 64
_LARGE_ERROR = 0.25


class Tag(Int8Step):
    kind = "tag"
    yields = "scores"
    shares = "images"

    model: Annotated[str, Input("tagger")]
    """The step that trained the tagger or the probe."""
    images: Annotated[str, Input("pixels", "embeddings")]
    """The step that gives its input: pixels for a CNN tagger, and embeddings for a probe."""
    precision: Literal[Precision, "int8"] = "auto"
    """The model's number format. `auto` is bf16 on a GPU that has it, and fp32 elsewhere. `native` also
    takes bf16 on a CPU that has it. `int8` keeps the step on CPUs, where it is faster, and changes the
    results a little."""
    compile: Annotated[bool | Literal["auto"], SPEED_ONLY] = "auto"
    """Whether to use torch.compile. `auto` runs a CNN on ONNX Runtime on CPUs, and otherwise compiles it for
    a long run."""

    @property
    def fits(self) -> bool:
        return self.precision == "int8"

    def fit_splits(self) -> tuple[str, ...]:
        return ("train",)

    def check(self, node: Node) -> None:
        tagger, given = node.input("model"), node.input("images")
        own = tagger.input(cast(ConceptTraining, tagger.step).rows_field)
        if given is not own and "embeddings" in (given.step.yields, own.step.yields):
            raise InputError(f"'{tagger.name}' was trained on '{own.name}', and cannot read '{given.name}'")
        if self.fits and (given.step.yields != "pixels" or self.compile != "auto"):
            raise InputError("`precision: int8` is for a CNN tagger on ONNX Runtime, so with `compile: auto`")

    def fit(self, context: Context) -> Facts:
        """Training images set the range of each layer's numbers, and others tell what rounding costs."""
        from raycap.concepts.taggers.onnx_batches import for_batches
        from raycap.concepts.taggers.onnx_int8 import in_int8, rounding_error

        node, images = context.node, context.node.input("images")
        if (graph := self._exported(node, decoder_of(images).size, context.progress.say)) is None:
            raise InputError(f"{node.name}: int8 needs ONNX Runtime. Use another `precision`.")
        pixels = _some_images(images.shards("train"), 2 * _CALIBRATING)
        if (rounded := in_int8(graph, pixels[::2])) is graph:
            raise InputError(f"{node.name}: int8 rounds convolutions, and this backbone has too few of them.")
        node.fit.write(_INT8_GRAPH, for_batches(rounded))
        error = rounding_error(graph, rounded, pixels[1::2]) if len(pixels) > 3 else None
        if error and error > _LARGE_ERROR:
            context.progress.say(
                f"{node.name}: int8 moves this tagger's logits by {error:.0%} of their spread between "
                "images. Compare its score with that of fp32 before you use it."
            )
        return {"rounding_error": error}

    def stage(self, site: Site) -> Stage:
        tagger, inputs, placement = site.node.input("model"), [site.node.input("images")], site.placement
        is_cnn, facts = inputs[0].step.yields == "pixels", {"vocabulary": tagger.fit.facts["vocabulary"]}
        if graph := is_cnn and self._graph(site):
            load = partial(_on_onnx, graph, placement.threads, "int8" if self.fits else "fp32")
            return Stage(
                inputs, load, self.batch(placement, 0) if self.batch_size else None, facts, threaded=True
            )
        compiles = self.compiles(placement, is_cnn * site.images // placement.workers)
        load, batch = (
            partial(self._load, tagger, placement, compiles),
            self.batch(placement, 8 if is_cnn else 128, 512),
        )
        return Stage(inputs, load, batch, facts, takes_tensors=True)

    def _graph(self, site: Site) -> bytes | None:
        """The tagger for ONNX Runtime, where that serves. The driver exports it, once for all actors."""
        tagger, pixels = site.node.input("model"), decoder_of(site.node.input("images"))
        if self.fits:
            return site.node.fit.read(_INT8_GRAPH)
        # For `native`, the workers' CPUs are taken to be like the driver's.
        in_bf16 = self.precision == "bf16" or (self.precision == "native" and has_bf16())
        if self.compile != "auto" or in_bf16 or site.placement.gpus:
            return None
        # Exporting takes seconds, most of them to import torch, so the graph is kept with the weights.
        start = f"graph-{pixels.size}v{_GRAPH_VERSION}w{zlib.crc32(tagger.fit.read(WEIGHTS)):08x}-"
        for name in tagger.fit.names():
            if name.startswith(start) and name == _name(start, graph := Folder.read(tagger.fit, name)):
                return graph
        if (exported := self._exported(site.node, pixels.size, site.say)) is None:
            return None
        from raycap.concepts.taggers.onnx_batches import for_batches

        exported = for_batches(exported)
        if site.store and tagger.fit.parent.address == site.store.address:
            tagger.fit.write(_name(start, exported), exported)
        return exported

    @staticmethod
    def _exported(node: Node, size: int, say: Callable[[str], None]) -> bytes | None:
        tagger = node.input("model")
        with _ONE_EXPORT:
            import torch

            from raycap.concepts.taggers.onnx_export import NotExported, exported

            with torch.random.fork_rng(devices=[]):
                model = cast(ConceptTraining, tagger.step).trained(tagger)
            try:
                return exported(model, size)
            except NotExported as reason:
                say(f"{node.name}: on torch, since ONNX Runtime fails on it: {reason}")
                return None

    def compiles(self, placement: Placement, images: int) -> bool:
        if self.compile != "auto":
            return self.compile
        repays = images >= (COMPILE_FROM_GPU if placement.gpus else COMPILE_FROM_CPU)
        return repays and shutil.which("g++") is not None

    def _load(self, tagger: Node, placement: Placement, compiles: bool) -> Compute:
        from raycap.concepts.taggers.multilabel import Scorer

        device, model = (
            worker_device(placement, self.precision),
            cast(ConceptTraining, tagger.step).trained(tagger),
        )
        scorer = Scorer(model, device, compiles)
        return lambda ids, pixels: scorer.start(pixels)

    def estimate(self, node: Node, placement: Placement, sizes: Sizes) -> Estimate:
        scores = Estimate(disk=4 * sizes.concepts * sizes.images[node.name])
        if not isinstance(node.input("model").step, CnnTraining):
            return memory.process(placement) + scores
        (model, weights), size = tagger_sizes(node, sizes), memory.value_bytes(self.precision, placement)
        working = (
            3
            * size
            * model.largest
            * views_of(node, sizes)
            * min(self.batch(placement, 8).first, sizes.shard_size)
        )
        return memory.inference(Weights(weights.total), working, size, placement) + scores


def _name(start: str, graph: bytes) -> str:
    return f"{start}{zlib.crc32(graph):08x}.onnx"


def _some_images(shards: Sequence[Shard], count: int) -> np.ndarray:
    """From all over the split, since neighbouring IDs are often of one kind. Of a study, its first image."""
    chosen = [values for shard in shards[:: -(-len(shards) // 8)] if len(values := shard.read().values)]
    pixels = np.concatenate([each[:, 0] if each.ndim == 5 else each for each in chosen])
    return pixels[:: max(1, len(pixels) // count)][:count]


def _on_onnx(graph: bytes, threads: int, precision: str) -> Compute:
    from raycap.concepts.taggers.onnx_scorer import OnnxScorer

    chose(precision)
    scorer = OnnxScorer(graph, threads)
    return lambda ids, pixels: scorer(pixels)
