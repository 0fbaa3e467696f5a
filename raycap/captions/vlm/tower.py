"""A vision-language model's frozen tower and projector, apart from the rest so that they can run once."""

from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from raycap.captions.settings import Viewing
from raycap.captions.vlm import own_shape
from raycap.captions.vlm.lanczos import keep_lanczos
from raycap.captions.vlm.loading import load_whole, name_of
from raycap.errors import InputError
from raycap.models.views import for_each_view
from raycap.pretrained import Source


class Tower(nn.Module):
    """Maps uint8 images to (images, tokens, width), and studies to (studies, slots, tokens, width).

    The tokens are those that the language model reads, rounded to the type in which they are stored.
    """

    def __init__(self, whole: Any, image_processor: Any, token_type: torch.dtype, viewing: Viewing) -> None:
        super().__init__()
        self.is_blip = whole.config.model_type == "blip"
        if not self.is_blip:
            whole.set_submodule(name_of(whole.get_decoder(), whole), nn.Identity())
        self.vision = (whole.vision_model if self.is_blip else whole.base_model).requires_grad_(False).eval()
        keep_lanczos(image_processor)
        self.image_processor, self.token_type = image_processor, token_type
        self.grids = own_shape.Grids(image_processor) if viewing.own_shape else None

    @classmethod
    def load(cls, source: Source, viewing: Viewing, token_type: str = "float16") -> "Tower":
        whole, processor = load_whole(source, viewing)
        return cls(whole, processor.image_processor, getattr(torch, token_type), viewing)

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> Tensor:
        return self._stored(for_each_view(self._tokens, pixels))

    def _tokens(self, pixels: Tensor) -> Tensor:
        images = [[(own_shape.content(each) if self.grids else each).permute(2, 0, 1)] for each in pixels]
        given = self.image_processor(images, return_tensors="pt", input_data_format="channels_first")
        inputs = {name: each.to(pixels.device) for name, each in given.items() if torch.is_tensor(each)}
        inputs["pixel_values"] = inputs["pixel_values"].to(self.vision.dtype)
        if self.is_blip:
            return self.vision(pixel_values=inputs["pixel_values"]).last_hidden_state
        takes = signature(self.vision.get_image_features).parameters
        inputs = {name: each for name, each in inputs.items() if name in takes}
        output = self.vision.get_image_features(**inputs, return_dict=True)
        # Qwen3-VL has more features for each token, which follow the first in its row.
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        listed = [torch.cat([part.reshape(-1, part.shape[-1]) for part in level]) for level in levels]
        if self.grids is None:
            return torch.cat(listed, 1).unflatten(0, (len(pixels), -1))
        grids = given["image_grid_thw"][:, 1:] // self.image_processor.merge_size
        return own_shape.packed(torch.cat(listed, 1), grids, self.grids.room(pixels.shape[1]))

    def _stored(self, tokens: Tensor) -> Tensor:
        if self.token_type == torch.float16 and tokens.abs().amax() > torch.finfo(torch.float16).max:
            raise InputError("This model's vision tokens overflow float16. Store them with `dtype: float32`.")
        return tokens.to(self.token_type)
