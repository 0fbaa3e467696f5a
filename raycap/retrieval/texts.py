"""One vector for each short text, from a transformers text encoder."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from transformers import AutoModel

from raycap.models.loading import POOLER, whole_model
from raycap.pretrained import Source, load_tokenizer

_BATCH = 64
_LONGEST = 64


@torch.no_grad()
def embed_texts(
    source: Source, texts: Sequence[str], pooling: Literal["first", "mean"] = "first"
) -> np.ndarray:
    """MedCPT's query encoder is read at its first token, and a sentence encoder by the mean of all."""
    tokenizer = load_tokenizer(source)
    model = whole_model(AutoModel, source, POOLER, dtype=torch.float32)
    options = {"padding": True, "truncation": True, "max_length": _LONGEST, "return_tensors": "pt"}
    batches = (
        tokenizer(list(texts[start : start + _BATCH]), **options) for start in range(0, len(texts), _BATCH)
    )
    vectors = []
    for batch in batches:
        states, mask = model(**batch).last_hidden_state, batch["attention_mask"][..., None]
        vectors.append(states[:, 0] if pooling == "first" else (states * mask).sum(1) / mask.sum(1))
    return torch.cat(vectors).numpy()
