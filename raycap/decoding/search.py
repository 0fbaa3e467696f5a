"""Picks the search that the settings ask for."""

from collections.abc import Sequence

import torch

from raycap.decoding.beam import Guide, beam_search
from raycap.decoding.sampling import roll_out
from raycap.decoding.settings import Decoding
from raycap.decoding.stepper import Hypothesis, Stepper


@torch.no_grad()
def search(
    decoder: Stepper, settings: Decoding, keys: Sequence[int], guide: Guide | None = None
) -> list[list[Hypothesis]]:
    """Decode a batch. `keys` holds a number for each row, which seeds its samples."""
    if (settings.sample or settings.groups > 1) and guide is not None:
        raise ValueError("A guide ranks the candidates of a plain beam search, not samples or groups.")
    if settings.sample or (settings.beams == 1 and guide is None):
        return roll_out(decoder, settings, keys)
    return beam_search(decoder, settings, guide)
