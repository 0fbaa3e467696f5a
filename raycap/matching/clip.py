"""CLIP-style models from transformers and from open_clip."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raycap.errors import InputError
from raycap.extras import needing
from raycap.matching.matcher import Matcher
from raycap.models.image_sizes import input_size
from raycap.models.loading import image_processor_of, whole_model
from raycap.models.pixels import Normalise
from raycap.pretrained import Source, load_tokenizer

_OPEN_CLIP_FILES = (
    "open_clip_*",
    "tokenizer*",
    "special_tokens_map.json",
    "vocab.*",
    "merges.txt",
    "*.model",
)
# RoBERTa counts its positions from 2.
_SPECIAL_PLACES = {"roberta": 2, "xlm-roberta": 2, "altclip_text_model": 2}


class TransformersMatcher(Matcher):
    """Any model with `get_image_features` and `get_text_features`, such as CLIP and SigLIP."""

    def __init__(self, source: Source) -> None:
        from transformers import AutoModel

        super().__init__()
        self.model = whole_model(AutoModel, source, dtype=torch.float32)
        if not all(hasattr(self.model, f"get_{side}_features") for side in ("image", "text")):
            kind = self.model.config.model_type
            raise InputError(f"{source.name} is a {kind} model, which does not match images with texts.")
        processor = image_processor_of(source)
        if hasattr(processor, "max_num_patches"):
            raise InputError(f"{source.name} takes images of any shape. Use its fixed-resolution variant.")
        self.size = input_size(processor)
        self.normalise = Normalise(processor.image_mean, processor.image_std, self.size)
        self.tokenizer = load_tokenizer(source)
        text = self.model.config.text_config
        places = text.max_position_embeddings - _SPECIAL_PLACES.get(text.model_type, 0)
        self.limit = min(self.tokenizer.model_max_length, places)
        # SigLIP reads its vector from the last position, and was trained on texts padded to the limit.
        self.reads_padding = text.model_type.startswith("siglip")

    def image_features(self, pixels: Tensor) -> Tensor:
        return self.model.get_image_features(pixel_values=self.normalise(pixels)).pooler_output

    def text_features(self, texts: list[str]) -> Tensor:
        tokens = self._tokens(self.tokenizer, texts, self.limit, self.reads_padding)
        mask = None if self.reads_padding else tokens.get("attention_mask")
        return self.model.get_text_features(input_ids=tokens["input_ids"], attention_mask=mask).pooler_output


class OpenClipMatcher(Matcher):
    """An open_clip model, such as BiomedCLIP."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.model, place = open_clip_model(source)
        import open_clip

        self.tokenizer = open_clip.get_tokenizer(place)
        if hasattr(self.tokenizer, "tokenizer"):
            self.tokenizer.tokenizer.split_special_tokens = True
        config = self.model.visual.preprocess_cfg
        self.size = int(np.max(config["size"]))
        self.normalise = Normalise(config["mean"], config["std"], self.size)

    def image_features(self, pixels: Tensor) -> Tensor:
        return self.model.encode_image(self.normalise(pixels))

    def text_features(self, texts: list[str]) -> Tensor:
        return self.model.encode_text(self.tokenizer(texts).to(self._where))


def open_clip_model(source: Source) -> tuple[Any, str]:
    """The model, and open_clip's name for its folder."""
    from huggingface_hub import snapshot_download

    with needing("open-clip", source.name):
        import open_clip
    folder = source.name
    if not source.is_folder:
        folder = snapshot_download(
            source.name, revision=source.revision, allow_patterns=list(_OPEN_CLIP_FILES)
        )
    # open_clip would go on with random weights.
    if not any(file.suffix in (".safetensors", ".bin", ".pth") for file in Path(folder).iterdir()):
        raise InputError(f"{source.name} holds no weights.")
    return open_clip.create_model(f"local-dir:{folder}", pretrained_text=False), f"local-dir:{folder}"
