"""What a search needs of a decoder, and what it gives back."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

import numpy as np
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

    def keep(self, rows: np.ndarray) -> None:
        """Go on with these rows only, in this order."""


class Refilling(ABC):
    """A stepper that can also begin with some of its rows, and let in the others as those end."""

    waiting: int
    room = 0
    """How many more rows may still be handed to it, once it has begun."""

    @abstractmethod
    def begin_some(self, beams: int, steps: int) -> int:
        """As `begin`, with as many rows as are decoded at once."""

    @abstractmethod
    def admit(self) -> int:
        """Let the next rows in, behind the live ones, if enough slots are free. Returns their number."""


def survivors(alive: np.ndarray) -> np.ndarray:
    """The live rows, ordered so that the fewest move: the last ones fill the gaps."""
    order = np.arange(count := int(alive.sum()))
    order[~alive[:count]] = alive[count:].nonzero()[0] + count
    return order


def sent(values: np.ndarray, device: torch.device) -> Tensor:
    """A copy on the device, for which the host does not wait."""
    tensor = torch.tensor(values)
    return (
        tensor.pin_memory().to(device, non_blocking=True)
        if device.type == "cuda" and len(tensor)
        else tensor.to(device)
    )
