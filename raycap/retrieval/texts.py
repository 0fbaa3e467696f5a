"""One vector for each short text, from a transformers text encoder."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from raycap.pretrained import Source, loading

_BATCH = 64
_LONGEST = 64


@torch.no_grad()
def embed_texts(source: Source, texts: Sequence[str]) -> np.ndarray:
    """The first token's state, which is how MedCPT's query encoder is read."""
    with loading(source.name):
        tokenizer = AutoTokenizer.from_pretrained(source.name, revision=source.revision)
        model = AutoModel.from_pretrained(source.name, revision=source.revision, dtype=torch.float32).eval()
    options = {"padding": True, "truncation": True, "max_length": _LONGEST, "return_tensors": "pt"}
    batches = (
        tokenizer(list(texts[start : start + _BATCH]), **options) for start in range(0, len(texts), _BATCH)
    )
    return np.concatenate([model(**batch).last_hidden_state[:, 0].numpy() for batch in batches])
