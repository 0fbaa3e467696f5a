"""A transformers vision encoder as a tagger's backbone."""

import torch
from torch import Tensor, nn

from raycap.errors import InputError
from raycap.models.image_sizes import input_size
from raycap.models.loading import BESIDE_FEATURES, image_processor_of, whole_model
from raycap.pretrained import Source


class TransformersBackbone(nn.Module):
    """Offers what a tagger uses of a timm model. Of a CLIP-style model it keeps the image side."""

    def __init__(self, source: Source) -> None:
        from transformers import AutoModel

        super().__init__()
        model = whole_model(AutoModel, source, BESIDE_FEATURES, dtype=torch.float32)
        self.model = getattr(model, "vision_model", model)
        if self.model.main_input_name != "pixel_values":
            raise InputError(f"{source.name} is not a vision encoder.")
        processor = image_processor_of(source)
        side = input_size(processor)
        with torch.no_grad():
            features = self.eval().forward_features(torch.zeros(1, 3, side, side))
        self.num_features = features.shape[1 if features.ndim == 4 else 2]
        patch = getattr(self.model.config, "patch_size", None)
        if features.ndim == 3 and patch:
            # Class and register tokens. An encoder that merges its patches, such as Swin, has none.
            self.num_prefix_tokens = max(0, features.shape[1] - (side // patch) ** 2)
        self.pretrained_cfg = {
            "mean": processor.image_mean,
            "std": processor.image_std,
            # DINOv2 fits its positions to any size by itself.
            "fixed_input_size": features.ndim == 3 and not self.model.config.model_type.startswith("dinov"),
            "input_size": (3, side, side),
        }

    def forward_features(self, images: Tensor) -> Tensor:
        return self.model(pixel_values=images).last_hidden_state

    def set_grad_checkpointing(self) -> None:
        if not self.model.supports_gradient_checkpointing:
            raise InputError(f"{self.model.config.model_type} has no train.activation_checkpointing.")
        self.model.gradient_checkpointing_enable({"use_reentrant": False})
