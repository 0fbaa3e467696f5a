"""Rows of tokens to one tensor, and the places of the real tokens in it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

_LEAST_STEP = 128


def pad(rows: Sequence[Sequence[int]], value: int = 0) -> tuple[Tensor, Tensor]:
    """Pad on the right to the longest row. Returns the tokens and their mask."""
    longest = max(map(len, rows))
    tokens = torch.tensor([[*row, *[value] * (longest - len(row))] for row in rows], dtype=torch.long)
    return tokens, (torch.arange(longest) < torch.tensor([len(row) for row in rows])[:, None]).long()


def widened(rows: Tensor, multiple: int, value: int = 0) -> Tensor:
    """Pad on the right, to a width that is a multiple of this."""
    return functional.pad(rows, (0, -rows.shape[1] % multiple), value=value)


def places_of(mask: Tensor) -> Tensor:
    """Where the real tokens lie in the flattened rows. The host waits for a GPU to count them."""
    return mask.flatten().nonzero()[:, 0]


def rounded_places(mask: Tensor) -> Tensor:
    """`places_of`, and then up to an eighth more places of padding, so that few different counts occur."""
    count = int(mask.sum())
    step = max(_LEAST_STEP, 1 << max(0, count.bit_length() - 4))
    return mask.flatten().int().argsort(descending=True, stable=True)[: count + -count % step]
