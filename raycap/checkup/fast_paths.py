"""Each fast path on random weights, against what it stands in for."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from io import BytesIO
from logging.handlers import BufferingHandler
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from raycap.captions.instructblip.t5_training_pass import decoder_states
from raycap.checkup import training
from raycap.checkup.comparison import TOLERANCES, compared
from raycap.checkup.decoders import BEAMS, T5, Decoder, Llama, Recorder
from raycap.checkup.findings import Finding, attempted, failure
from raycap.checkup.fused_layers import fast_tower, fp8_products, fused_decoder
from raycap.concepts.taggers.cnn import CnnTagger, load_backbone
from raycap.concepts.taggers.multilabel import Scorer
from raycap.corpus.images.decode import decode
from raycap.corpus.phantoms import draw_phantom
from raycap.decoding.cuda_graphs import GRAPHS, Step, cuda_graph, release_buffers
from raycap.engine.local import train_here
from raycap.models.devices import Device
from raycap.models.packed_linear import Products
from raycap.pipeline import gpu_decoder
from raycap.pipeline.values import leaving, on_host


def decoding(device: Device, kind: type[Decoder]) -> Finding:
    batch = kind(device)
    return compared(batch.by_stepper, batch.by_transformers, "transformers", TOLERANCES[device.dtype])


def cuda_graphs(device: Device, kind: type[Decoder], record: Recorder = cuda_graph) -> Finding:
    def insisting(step: Step) -> Step:
        if (replay := record(step)) is None:
            raise RuntimeError("an earlier recording has failed on this GPU")
        return replay

    batch = kind(device)
    try:
        with _warnings() as logged:
            graphed = partial(batch.by_stepper, insisting)
            found = compared(graphed, batch.by_stepper, "plain launches", TOLERANCES[device.dtype])
    finally:
        release_buffers()
    if found.status == "failed":
        return Finding("failed", f"{found.detail}. Turn graphs off with {GRAPHS}=0.", found.figures)
    return _unless_it_fell_back(found, logged)


def t5_training(device: Device) -> Finding:
    """The pass that leaves out the captions' padding, by its states and their gradient."""
    batch = T5(device)
    model, encoded, labels = batch.model, batch.states.requires_grad_(), batch.tokens[..., 0].T
    lengths = torch.randint(1, labels.shape[1] + 1, (len(labels), 1), device=device.where)
    labels = labels.masked_fill(~(real := torch.arange(labels.shape[1], device=device.where) < lengths), -100)
    weights = torch.randn(int(real.sum()), encoded.shape[2]).to(encoded)

    def plain() -> Tensor:
        given = model.prepare_decoder_input_ids_from_labels(labels)
        return model.decoder(given, None, encoded, batch.mask, use_cache=False).last_hidden_state[real]

    @torch.enable_grad()
    def with_gradient(states_of: Callable[[], Tensor]) -> Tensor:
        (gradient,) = torch.autograd.grad(((states := states_of()) * weights).sum(), encoded)
        return torch.cat([each.detach().flatten() for each in (states, gradient)])

    fast = partial(decoder_states, model, encoded, batch.mask, labels, real)
    tolerance = TOLERANCES[device.dtype]
    return compared(partial(with_gradient, fast), partial(with_gradient, plain), "transformers", tolerance)


def lone_update(device: Device) -> Finding:
    found: list[Finding] = []
    with _warnings() as logged:
        train_here(lambda post: post(training.lone_update(device)), found.append, device.where.type == "cuda")
    return _unless_it_fell_back(found[0], logged)


def _unless_it_fell_back(found: Finding, logged: list[logging.LogRecord]) -> Finding:
    why = "; ".join(dict.fromkeys(each.getMessage() for each in logged))
    return Finding("warning", why, found.figures) if why and found.status != "failed" else found


@contextmanager
def _warnings() -> Iterator[list[logging.LogRecord]]:
    log, handler = logging.getLogger("raycap"), BufferingHandler(1000)
    log.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        log.removeHandler(handler)


def triton_attention(device: Device) -> Finding:
    """Late in a search, where beams share all but their last few ancestors."""
    rows, heads, steps, width = 128, 32, 64, 64
    like: dict[str, Any] = {"device": device.where, "dtype": device.dtype}
    queries = torch.randn(rows, BEAMS, heads, width, **like).transpose(1, 2) / width**0.5
    keys, values = torch.randn(2, rows, heads, steps * BEAMS, width, **like)
    ancestors = torch.randint(BEAMS, (rows, BEAMS, steps), device=device.where)
    ancestors[..., :-4] = ancestors[:, :1, :-4].clone()
    hidden = functional.one_hot(ancestors, BEAMS).flatten(-2)[:, None] == 0
    mask = torch.randn(rows, heads, BEAMS, steps * BEAMS, **like).masked_fill(hidden, -torch.inf)
    try:
        from raycap.decoding.beam_attention import attend

        attend(queries, keys, values, mask)
    except Exception as error:  # Triton may be missing, or lack a C compiler, or not know this GPU.
        return Finding("warning", f"decoding will use PyTorch's slower attention: {failure(error).detail}")

    def often(attention: Callable[..., Tensor], **options: Any) -> Callable[[], Tensor]:
        return lambda: [attention(queries, keys, values, mask, **options) for _ in range(20)][-1]

    plain = often(functional.scaled_dot_product_attention, scale=1.0)
    return compared(often(attend), plain, "PyTorch's attention", TOLERANCES[device.dtype])


def pinned_transfers(device: Device) -> Finding:
    """All batches are sent before any is awaited, as in a step that maps rows."""
    batches = np.random.default_rng(0).integers(0, 256, (8, 64, 224, 224, 3), np.uint8)

    def work(pixels: Tensor) -> Tensor:
        return pixels.flatten(1).sum(1) % 2**16

    def fast() -> np.ndarray:
        return np.concatenate(list(map(on_host, [leaving(work(device.put(each))) for each in batches])))

    def plain() -> np.ndarray:
        return np.concatenate([work(torch.from_numpy(each).to(device.where)).cpu() for each in batches])

    return compared(fast, plain, "pageable copies", 0)


def jpeg_decoder(device: Device) -> Finding:
    """On phantoms of several sizes. The tolerance is in grey levels, on average."""
    rng, files = np.random.default_rng(0), []
    for side in rng.integers(300, 600, 128).tolist():
        draw_phantom(rng).image.convert("L").resize((side, 512)).save(file := BytesIO(), "JPEG")
        files.append(file.getvalue())
    tensors = [torch.frombuffer(bytearray(file), dtype=torch.uint8) for file in files]
    images = gpu_decoder.decoded(tensors, 1, 224, "stretch", device.where).cpu().numpy()
    off = float(np.abs(images.astype(np.float32) - np.stack([decode(file, 224) for file in files])).mean())
    said = f"{off:.2f} grey levels from Pillow's pictures"
    if off > gpu_decoder.TOLERANCE:
        return Finding("warning", f"JPEG files will be decoded on CPUs, since this GPU's are {said}")
    return Finding("ok", said)


def packed_linear(device: Device) -> Finding:
    layers, inputs = [nn.Linear(1024, 1024) for _ in range(8)], torch.randn(24, 1024)
    if not (products := Products(layers, len(inputs))).packed:
        return Finding("skipped", "this PyTorch has no MKL")
    return compared(
        lambda: torch.stack([products(layer, inputs) for layer in layers]),
        lambda: torch.stack([layer(inputs) for layer in layers]),
        "PyTorch's layers",
        TOLERANCES[device.dtype],
    )


def _tagger(images: int) -> tuple[CnnTagger, np.ndarray]:
    model = CnnTagger(load_backbone("efficientnet_b0"), 100)
    pixels = (
        np.random.default_rng(0).integers(0, 256, (images, 8, 8, 3), np.uint8).repeat(16, 1).repeat(16, 2)
    )
    # Without the images' own statistics in batch norm, random weights give every image the same logits.
    torch.optim.swa_utils.update_bn([torch.tensor(pixels)], model)
    return model, pixels


def compiled_tagger(device: Device) -> Finding:
    """In fp32, since a random network magnifies bf16's rounding past any tolerance."""
    (model, pixels), exact = _tagger(32), Device(device.where, torch.float32)
    plain, compiled = Scorer(model, exact), Scorer(deepcopy(model), exact, compiles=True)
    compiled(pixels)  # A size is compiled when it comes again.
    with _warnings() as logged:
        found = compared(lambda: compiled(pixels), lambda: plain(pixels), "the uncompiled tagger", 1e-2)
    if found.status == "failed":
        return Finding("failed", f"{found.detail}. Give `tag` the setting `compile: false`.", found.figures)
    return _unless_it_fell_back(found, logged)


def onnx_runtime(device: Device) -> Finding:
    from raycap.concepts.taggers.onnx_export import TOLERANCE, NotExported, exported
    from raycap.concepts.taggers.onnx_scorer import OnnxScorer

    model, pixels = _tagger(4)
    try:
        scorer = OnnxScorer(exported(device.serve(model), pixels.shape[1]), torch.get_num_threads())
    except NotExported as error:
        return Finding("warning", f"taggers will run in PyTorch, which is slower on CPUs: {error}")
    return compared(
        lambda: scorer(pixels), lambda: model(torch.tensor(pixels)).sigmoid(), "PyTorch", TOLERANCE
    )


@torch.no_grad()
def check_fast_paths(gpu: bool) -> dict[str, Finding]:
    def run(check: Callable[[Device], Finding], on_gpu: bool) -> Finding:
        if on_gpu and not gpu:
            return Finding("skipped", "it needs a GPU")
        torch.manual_seed(0)
        return attempted(lambda: check(Device.choose(on_gpu)))

    return {
        "packed linear layers": run(packed_linear, False),
        "ONNX Runtime": run(onnx_runtime, False),
        "T5 decoding": run(partial(decoding, kind=T5), gpu),
        "T5 training pass": run(t5_training, gpu),
        "decoder-only decoding": run(partial(decoding, kind=Llama), gpu),
        "pinned transfers": run(pinned_transfers, True),
        "JPEG decoder": run(jpeg_decoder, True),
        "Triton attention": run(triton_attention, True),
        "compiled tagger": run(compiled_tagger, True),
        "fast tower": run(fast_tower, True),
        "fused decoder layers": run(fused_decoder, True),
        "fp8 products": run(fp8_products, True),
        "fused T5 training": run(partial(training.fused_training, kind=T5), True),
        "fused decoder-only training": run(partial(training.fused_training, kind=Llama), True),
        "attention with no mask": run(training.unmasked_attention, True),
        "shared batch norm": run(training.shared_batch_norm, True),
        "a lone GPU's update": run(lone_update, True),
        # Last, because a recording that fails can leave the GPU unusable to this process.
        "CUDA graphs": run(partial(cuda_graphs, kind=T5), True),
        "decoder-only CUDA graphs": run(partial(cuda_graphs, kind=Llama), True),
        "a tagger's training as a CUDA graph": run(training.recorded_training, True),
        "T5's training as a CUDA graph": run(training.recorded_t5_training, True),
    }
