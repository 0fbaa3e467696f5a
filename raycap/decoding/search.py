"""Picks the search that the settings ask for."""

from collections.abc import Sequence

from raycap.decoding.beam import Guide, beam_search
from raycap.decoding.engine import Engine
from raycap.decoding.sampling import drawing
from raycap.decoding.settings import Decoding
from raycap.decoding.stepper import Hypothesis, Stepper


def search(
    decoder: Stepper, settings: Decoding, keys: Sequence[int], guide: Guide | None = None
) -> list[list[Hypothesis]]:
    """Decode a batch. `keys` holds a number for each row, which seeds its samples."""
    return engine_for(decoder, settings, keys, guide).finish()


def engine_for(
    decoder: Stepper, settings: Decoding, keys: Sequence[int], guide: Guide | None = None
) -> Engine:
    if (settings.sample or settings.groups > 1) and guide is not None:
        raise ValueError("A guide ranks the candidates of a plain beam search, not samples or groups.")
    if settings.sample or (settings.beams == 1 and guide is None):
        return drawing(decoder, settings, keys)
    return beam_search(decoder, settings, guide)
