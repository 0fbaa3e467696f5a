"""Multi-label losses for concepts that are nearly always absent."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


@dataclass
class FocusedLoss:
    """Ridnik et al.'s asymmetric loss, summed. With equal exponents and no margin it is the focal loss, and
    with none of either it is binary cross-entropy."""

    present_exponent: float = 0.0
    absent_exponent: float = 0.0
    margin: float = 0.0
    """Taken off an absent concept's probability, so that one below it costs nothing."""
    present_weights: Tensor | None = None

    def __call__(self, logits: Tensor, present: Tensor, counted: Tensor | None) -> Tensor:
        # All in logarithms: a power of a probability that has rounded to 0 has no finite gradient.
        log_yes, log_no = functional.logsigmoid(logits), functional.logsigmoid(-logits)
        found = -log_yes * (self.present_exponent * log_no).exp()
        if self.margin:
            excess = (logits.sigmoid() - self.margin).clamp(min=1e-12)
            log_yes, log_no = excess.log(), (-excess).log1p()
        missing = -log_no * (self.absent_exponent * log_yes).exp()
        if self.present_weights is not None:
            self.present_weights = self.present_weights.to(found.device)
            found = found * self.present_weights.to(found)
        losses = present * found + (1 - present) * missing
        return (losses if counted is None else losses * counted).sum()


def balancing_weights(counts: np.ndarray, images: np.ndarray, most: float) -> Tensor:
    """For each concept, the images without it over those with it, kept between 1 and `most`.

    `images` counts those for which it is known.
    """
    return torch.tensor((images - counts) / counts.clip(min=1)).clamp(1, most).float()
