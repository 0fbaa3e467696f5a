"""Orders each image's candidate captions by their cosine with the image."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from raycap.matching.matcher import Matcher


def reranked(matcher: Matcher, pixels: np.ndarray, candidates: Sequence[Sequence[str]]) -> list[list[str]]:
    """Best first. Ties keep their order, and an empty caption goes last."""
    rows = [list(row) for row in candidates]
    open_rows = [number for number, row in enumerate(rows) if len(set(row)) > 1]
    if not open_rows:
        return rows
    texts = list(dict.fromkeys(text for number in open_rows for text in rows[number]))
    cosines = matcher.images(torch.tensor(pixels[open_rows])) @ matcher.texts(texts).T
    for number, values in zip(open_rows, cosines.tolist(), strict=True):
        rows[number] = _ordered(rows[number], dict(zip(texts, values, strict=True)))
    return rows


def _ordered(row: Sequence[str], cosines: Mapping[str, float]) -> list[str]:
    return sorted(row, key=lambda text: (not text.strip(), -cosines[text]))
