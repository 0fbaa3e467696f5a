"""A Triton kernel for the attention of one decoding step, in which a row's few beams are its only queries.

PyTorch's kernels are tiled for 64 queries, and read the whole cache. Beams soon share their ancestors, so
most of the cache is masked for all of them, and this kernel does not read those entries.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK, WARPS = 32, 2
# The smallest side of a matrix product in Triton.
_LEAST = 16


@triton.jit
def _attend(  # type: ignore[no-untyped-def]
    queries, keys, values, mask, mixed,
    query_row, query_head, query_beam, cache_row, cache_head, mask_row, mask_head, mask_beam, length,
    SCALE: tl.constexpr,
    BEAMS: tl.constexpr, WIDTH: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    beam, channel = tl.arange(0, TALL)[:, None], tl.arange(0, WIDE)[None, :]
    real = (beam < BEAMS) & (channel < WIDTH)
    query = tl.load(queries + row * query_row + head * query_head + beam * query_beam + channel, real, 0.0)
    mask += row * mask_row + head * mask_head + beam * mask_beam
    peak = tl.full((TALL,), -1e30, tl.float32)
    total, weighted = tl.zeros((TALL,), tl.float32), tl.zeros((TALL, WIDE), tl.float32)
    for start in range(0, length, BLOCK):
        entry = start + tl.arange(0, BLOCK)
        within = (beam < BEAMS) & (entry[None, :] < length)
        bias = tl.load(mask + entry[None, :], within, -float("inf")).to(tl.float32)
        seen = (tl.max(bias, 0) > -float("inf"))[:, None] & (channel < WIDTH)
        places = row * cache_row + head * cache_head + entry[:, None] * WIDTH + channel
        key, value = tl.load(keys + places, seen, 0.0), tl.load(values + places, seen, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * SCALE + bias
        higher = tl.maximum(peak, tl.max(scores, 1))
        shares, shrink = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total = total * shrink + tl.sum(shares, 1)
        weighted = weighted * shrink[:, None] + tl.dot(shares.to(value.dtype), value, input_precision="ieee")
        peak = higher
    places = ((row * BEAMS + beam) * tl.num_programs(1) + head) * WIDTH + channel
    tl.store(mixed + places, (weighted / tl.maximum(total, 1e-30)[:, None]).to(query.dtype), real)


def warps_for(tall: int, wide: int) -> int:
    """Wide heads need the registers of more threads."""
    return WARPS if wide <= 64 else min(8, tall * wide // 512)


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float = 1.0) -> Tensor:
    """As `scaled_dot_product_attention`.

    Keys and values are laid out alike, with each head's entries one after another.
    """
    rows, heads, beams, width = queries.shape
    mask = mask.expand(rows, heads, beams, -1)
    mixed = torch.empty((rows, beams, heads, width), dtype=queries.dtype, device=queries.device)
    tall, wide = (max(_LEAST, triton.next_power_of_2(side)) for side in (beams, width))
    strides = (*queries.stride()[:3], *keys.stride()[:2], *mask.stride()[:3])
    _attend[rows, heads](
        queries, keys, values, mask, mixed, *strides, keys.shape[2], float(scale),
        beams, width, tall, wide, BLOCK,
        num_warps=warps_for(tall, wide), num_stages=1,
    )  # fmt: skip
    return mixed.transpose(1, 2)
