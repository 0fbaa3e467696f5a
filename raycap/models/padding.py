"""Rows of tokens to one tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor


def pad(rows: Sequence[Sequence[int]], value: int = 0) -> tuple[Tensor, Tensor]:
    """Pad on the right to the longest row. Returns the tokens and their mask."""
    longest = max(map(len, rows))
    tokens = torch.tensor([[*row, *[value] * (longest - len(row))] for row in rows], dtype=torch.long)
    return tokens, (torch.arange(longest) < torch.tensor([len(row) for row in rows])[:, None]).long()
