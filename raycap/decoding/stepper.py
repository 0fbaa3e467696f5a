"""What a search needs of a decoder, and what it gives back."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

NO_START = -1
"""The start token of a decoder-only model, which goes on from its prompt."""


class Hypothesis(NamedTuple):
    tokens: list[int]
    """Without the start token. It ends with the end token unless the length limit cut it."""
    score: float
    """Log-probability over length ** length_penalty."""


class Stepper(Protocol):
    """A decoder part-way through a batch, with the same number of beams for each row."""

    start: int
    end: int
    device: torch.device

    def begin(self, beams: int, steps: int) -> int:
        """Allocate for a search, and return the number of rows."""

    def step(self, tokens: Tensor) -> Tensor:
        """Take each beam's last token (rows, beams). Return new logits (rows, beams, vocabulary)."""

    def follow(self, parents: Tensor) -> None:
        """Make each beam continue the beam that `parents` (rows, beams) names."""

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows only, in this order."""


def survivors(alive: Tensor) -> Tensor:
    """The live rows, ordered so that the fewest move: the last ones fill the gaps."""
    count = int(alive.sum())
    order = torch.arange(count, device=alive.device)
    order[~alive[:count]] = alive[count:].nonzero()[:, 0] + count
    return order
