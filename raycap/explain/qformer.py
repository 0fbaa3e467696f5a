"""Which vision tokens a caption's words rest on, found by hiding some of them from the Q-Former.

It needs no gradients, and one set of passes serves every word. On phantoms it also finds the lesion more
often than integrated gradients do.
"""

import re
from collections.abc import Sequence
from math import isqrt
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from raycap.captions.captioner import Captioner
from raycap.captions.protocol import IGNORED
from raycap.explain.heat import smoothed
from raycap.explain.terms import Span, overlaps
from raycap.models.padding import pad

MAX_TOKENS = 256
_PLACES = 7
"""Along each axis. A window is a quarter of the image wide, so neighbours overlap by half."""
_LEAD_IN = re.compile(r"(?:[^\s.;:]+ ){0,2}$")


class Attribution(NamedTuple):
    offsets: list[Span]
    """Each token's place in the caption."""
    windows: np.ndarray
    """Bool (windows, side, side)."""
    rises: np.ndarray
    """(windows, tokens): how much each token's negative log-likelihood rises when a window is hidden."""

    def of(self, span: Span) -> tuple[np.ndarray, float]:
        """A heat map, and the largest share of the span's probability that one window takes away."""
        rises = self.rises[:, [overlaps(offset, [span]) for offset in self.offsets]].sum(1)
        cells = np.tensordot(rises, self.windows, 1) / self.windows.sum(0)
        return smoothed(cells), float(-np.expm1(-max(rises.max(), 0)))


def with_lead_in(caption: str, span: Span) -> Span:
    """Adds the two words before it. After "bright solid", a model needs no image to write "nodule"."""
    lead = _LEAD_IN.search(caption, 0, span[0])
    return lead.start() if lead else span[0], span[1]


@torch.no_grad()
def attributions(
    model: Captioner, tokens: Tensor, prompts: Sequence[str], captions: Sequence[str]
) -> list[Attribution]:
    """`tokens` are (N, positions, width): a class token or none, and then a square grid."""
    encoded = model.text.tokenizer(
        list(captions),
        add_special_tokens=False,
        split_special_tokens=True,
        return_offsets_mapping=True,
        truncation=True,
        max_length=MAX_TOKENS,
    )
    labels = pad([[*row, model.text.end] for row in encoded["input_ids"]], IGNORED)[0].to(tokens.device)
    asked = {name: each.to(tokens.device) for name, each in model.text.prompts(list(prompts)).items()}
    windows = _windows(isqrt(tokens.shape[1]))
    hidden = functional.pad(torch.tensor(windows).flatten(1), (tokens.shape[1] - windows[0].size, 0))
    whole = model(tokens, labels, **asked)
    # Cross-attention reads the tokens as a set, so leaving some out is the same as masking them.
    losses = torch.stack([model(tokens[:, ~each], labels, **asked) for each in hidden.to(tokens.device)], 1)
    rises = (losses - whole[:, None]).cpu().numpy()
    return [
        Attribution(offsets, windows, rises[row, :, : len(offsets)])
        for row, offsets in enumerate(encoded["offset_mapping"])
    ]


def _windows(side: int) -> np.ndarray:
    width = -(-side // 4)
    starts = np.unique(np.linspace(0, side - width, _PLACES).round())[:, None]
    bands = (starts <= np.arange(side)) & (np.arange(side) < starts + width)
    return np.asarray(bands[:, None, :, None] & bands[None, :, None, :]).reshape(-1, side, side)
