"""Each fast path on random weights, against what it stands in for."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from raycap.checkup.comparison import compared
from raycap.checkup.findings import Finding, attempted, failure
from raycap.models.decoding.cuda_graphs import Step, cuda_graph
from raycap.models.decoding.generators import GRAPHS
from raycap.models.decoding.t5 import T5Stepper
from raycap.models.decoding.t5_graphed import GraphedT5Stepper, release_buffers
from raycap.models.devices import Device
from raycap.models.packed_linear import Products

_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
_BEAMS = 3


class _Decoding:
    """A T5 with a batch whose tokens and parents are fixed, so that a near tie cannot part two searches."""

    def __init__(self, device: Device) -> None:
        from transformers import T5Config, T5ForConditionalGeneration

        rows, steps, layers, heads = (32, 32, 12, 12) if device.where.type == "cuda" else (4, 8, 2, 4)
        config = T5Config(
            vocab_size=2048,
            d_model=64 * heads,
            d_ff=160 * heads,
            num_layers=1,
            num_decoder_layers=layers,
            num_heads=heads,
            feed_forward_proj="gated-gelu",
            decoder_start_token_id=0,
        )
        self.model = device.serve(T5ForConditionalGeneration(config))
        self.encoded = torch.randn(rows, 48, config.d_model).to(device.where, device.dtype)
        self.mask = (torch.arange(48) < torch.randint(32, 49, (rows, 1))).long().to(device.where)
        self.tokens = torch.randint(2, config.vocab_size, (steps, rows, _BEAMS)).to(device.where)
        self.parents = torch.randint(_BEAMS, (steps, rows, _BEAMS)).to(device.where)

    def by(self, stepper: T5Stepper) -> Tensor:
        """The last step's logits, which depend on all the steps before."""
        stepper.begin(_BEAMS, len(self.tokens))
        for tokens, parents in zip(self.tokens, self.parents, strict=True):
            logits = stepper.step(tokens)
            stepper.follow(parents)
        return logits

    def by_stepper(self) -> Tensor:
        return self.by(T5Stepper(self.model, self.encoded, self.mask))

    def by_transformers(self) -> Tensor:
        encoded, mask = (each.repeat_interleave(_BEAMS, 0) for each in (self.encoded, self.mask))
        first, cache = torch.arange(0, len(mask), _BEAMS, device=mask.device)[:, None], None
        for tokens, parents in zip(self.tokens, self.parents, strict=True):
            output = self.model(
                encoder_outputs=(encoded,),
                attention_mask=mask,
                decoder_input_ids=tokens.view(-1, 1),
                past_key_values=cache,
                use_cache=True,
            )
            cache = output.past_key_values
            cache.reorder_cache((first + parents).flatten())
        return output.logits.view(*tokens.shape, -1)


def t5_decoding(device: Device) -> Finding:
    batch = _Decoding(device)
    return compared(batch.by_stepper, batch.by_transformers, "transformers", _TOLERANCE[device.dtype])


def cuda_graphs(device: Device, record: Callable[[Step], Step | None] = cuda_graph) -> Finding:
    batch = _Decoding(device)
    replays: list[Step | None] = []

    def graphed() -> Tensor:
        logits = batch.by(stepper := GraphedT5Stepper(batch.model, batch.encoded, batch.mask, record))
        replays.extend(stepper.buffers.replays.values())
        return logits

    try:
        with _warnings() as logged:
            found = compared(graphed, batch.by_stepper, "plain launches", _TOLERANCE[device.dtype])
    finally:
        release_buffers()
    if found.status == "failed":
        return Finding("failed", f"{found.detail}. Turn graphs off with {GRAPHS}=0.", found.figures)
    if not all(replays):
        why = "; ".join(dict.fromkeys(each.getMessage() for each in logged))
        return Finding("warning", why or "a graph could not be recorded", found.figures)
    return found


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
    queries = torch.randn(rows, _BEAMS, heads, width, **like).transpose(1, 2) / width**0.5
    keys, values = torch.randn(2, rows, heads, steps * _BEAMS, width, **like)
    ancestors = torch.randint(_BEAMS, (rows, _BEAMS, steps), device=device.where)
    ancestors[..., :-4] = ancestors[:, :1, :-4].clone()
    hidden = functional.one_hot(ancestors, _BEAMS).flatten(-2)[:, None] == 0
    mask = torch.randn(rows, heads, _BEAMS, steps * _BEAMS, **like).masked_fill(hidden, -torch.inf)
    try:
        from raycap.models.decoding.beam_attention import attend

        attend(queries, keys, values, mask)
    except Exception as error:  # Triton may be missing, or lack a C compiler, or not know this GPU.
        return Finding("warning", f"decoding will use PyTorch's slower attention: {failure(error).detail}")

    def often(attention: Callable[..., Tensor], **options: Any) -> Callable[[], Tensor]:
        return lambda: [attention(queries, keys, values, mask, **options) for _ in range(20)][-1]

    plain = often(functional.scaled_dot_product_attention, scale=1.0)
    return compared(often(attend), plain, "PyTorch's attention", _TOLERANCE[device.dtype])


def pinned_transfers(device: Device) -> Finding:
    """All batches are sent before any is awaited, as in a step that maps rows."""
    batches = np.random.default_rng(0).integers(0, 256, (8, 64, 224, 224, 3), np.uint8)

    def work(pixels: Tensor) -> Tensor:
        return pixels.flatten(1).sum(1) % 2**16

    def fast() -> np.ndarray:
        return np.concatenate([device.take(work(device.put(each))) for each in batches])

    def plain() -> np.ndarray:
        return np.concatenate([work(torch.from_numpy(each).to(device.where)).cpu() for each in batches])

    return compared(fast, plain, "pageable copies", 0)


def packed_linear(device: Device) -> Finding:
    layers, inputs = [nn.Linear(1024, 1024) for _ in range(8)], torch.randn(24, 1024)
    if not (products := Products(layers, len(inputs))).packed:
        return Finding("skipped", "this PyTorch has no MKL")
    return compared(
        lambda: torch.stack([products(layer, inputs) for layer in layers]),
        lambda: torch.stack([layer(inputs) for layer in layers]),
        "PyTorch's layers",
        _TOLERANCE[device.dtype],
    )


def onnx_runtime(device: Device) -> Finding:
    from raycap.concepts.taggers.cnn import CnnTagger, load_backbone
    from raycap.concepts.taggers.onnx_export import TOLERANCE, NotExported, exported
    from raycap.concepts.taggers.onnx_scorer import OnnxScorer

    model = CnnTagger(load_backbone("efficientnet_b0"), 100)
    pixels = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8).repeat(16, 1).repeat(16, 2)
    # Without the images' own statistics in batch norm, random weights give every image the same logits.
    torch.optim.swa_utils.update_bn([torch.tensor(pixels)], model)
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
        "T5 decoding": run(t5_decoding, gpu),
        "pinned transfers": run(pinned_transfers, True),
        "Triton attention": run(triton_attention, True),
        # Last, because a recording that fails can leave the GPU unusable to this process.
        "CUDA graphs": run(cuda_graphs, True),
    }
