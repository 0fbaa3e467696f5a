"""A linear probe on a frozen encoder's embeddings."""

import numpy as np
import torch
from torch import Tensor, nn


class Probe(nn.Module):
    """Maps embeddings to one logit for each concept."""

    centre: Tensor
    spread: Tensor

    def __init__(self, width: int, concepts: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(()))
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(width, concepts)

    def standardise(self, embeddings: np.ndarray) -> None:
        """Take the centre and scale from training images, so that one learning rate suits every encoder."""
        sample = torch.tensor(embeddings)
        self.centre.copy_(sample.mean(0))
        self.spread.copy_((sample - self.centre).square().mean().sqrt().clamp(min=1e-6))

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.head(self.dropout((embeddings.to(self.centre.dtype) - self.centre) / self.spread))
