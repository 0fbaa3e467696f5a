"""InstructBLIP's frozen vision tower, apart from the rest so that it can run once."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import InstructBlipForConditionalGeneration, InstructBlipVisionModel

from raycap.captions.captioner import instructblip_config
from raycap.models.loading import image_processor_of, whole_model
from raycap.models.pixels import Normalise
from raycap.models.views import for_each_view
from raycap.pretrained import Source


class _VisionOnly(InstructBlipVisionModel):
    _keys_to_ignore_on_load_unexpected = (r"^(qformer|query_tokens|language_)",)


class Tower(nn.Module):
    """Maps uint8 images to vision tokens, rounded to the type in which they are stored."""

    def __init__(self, vision_model: Any, image_processor: Any, token_type: torch.dtype) -> None:
        super().__init__()
        size = vision_model.config.image_size
        self.normalise = Normalise(image_processor.image_mean, image_processor.image_std, size)
        self.vision_model, self.token_type = vision_model.requires_grad_(False).eval(), token_type

    @classmethod
    def load(cls, source: Source, dtype: torch.dtype, token_type: str = "float16") -> "Tower":
        """Read only the tower's weights out of a whole InstructBLIP checkpoint."""
        config = instructblip_config(source)
        if source.base:  # An adapter names its layers as the whole model does.
            whole = whole_model(InstructBlipForConditionalGeneration, source, apart=True)
            vision_model = whole.vision_model.to(dtype)
        else:
            names = {r"^vision_model\.": ""}
            vision_model = whole_model(
                _VisionOnly, source, config=config.vision_config, dtype=dtype, key_mapping=names
            )
        return cls(vision_model, image_processor_of(source), getattr(torch, token_type))

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> Tensor:
        """A study gets the tokens of each of its images, and zeros in its unused slots."""
        return for_each_view(self._tokens, pixels)

    def _tokens(self, pixels: Tensor) -> Tensor:
        return self.vision_model(pixel_values=self.normalise(pixels)).last_hidden_state.to(self.token_type)
