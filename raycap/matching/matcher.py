"""What every image-text model offers."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raycap.models.views import pooled

_TEXTS_AT_ONCE = 256


class Matcher(nn.Module):
    """Puts images and texts in one space. Neither's vector depends on the rest of its batch."""

    size: int
    """The side of the images that it was trained on. Others are resized."""

    def image_features(self, pixels: Tensor) -> Tensor:
        raise NotImplementedError

    def text_features(self, texts: list[str]) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def images(self, pixels: Tensor) -> Tensor:
        """Unit vectors in fp32, for uint8 (N, H, W, 3). For a study, along the mean of its images'."""

        def unit(images: Tensor) -> Tensor:
            return functional.normalize(self.image_features(images).float(), dim=-1)

        vectors = pooled(unit, pixels.to(self._where), "mean")
        return vectors if pixels.ndim == 4 else functional.normalize(vectors, dim=-1)

    @torch.no_grad()
    def texts(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors in fp32. A text is cut at the model's limit."""
        if not texts:
            return self.texts([""])[:0]
        order = sorted(range(len(texts)), key=lambda row: len(texts[row]))
        features = [
            self.text_features([texts[row] for row in order[start : start + _TEXTS_AT_ONCE]])
            for start in range(0, len(order), _TEXTS_AT_ONCE)
        ]
        return functional.normalize(torch.cat(features)[torch.tensor(order).argsort()].float(), dim=-1)

    @property
    def _where(self) -> torch.device:
        return next(self.parameters()).device

    def _tokens(
        self, tokenizer: Any, texts: list[str], limit: int, fill: bool = False
    ) -> Mapping[str, Tensor]:
        """`fill` pads to the limit. A token's name in the text stays plain text."""
        tokens: Mapping[str, Tensor] = tokenizer(
            texts,
            max_length=limit,
            truncation=True,
            padding="max_length" if fill else "longest",
            padding_side="right",
            split_special_tokens=True,
            return_tensors="pt",
        ).to(self._where)
        return tokens
