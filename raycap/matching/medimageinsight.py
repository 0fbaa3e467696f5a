"""MedImageInsight from its published files, without its own code: timm's DaViT and a text transformer."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import yaml
from timm.models.davit import DaVit
from torch import Tensor, nn
from transformers import CLIPTokenizer

from raycap.errors import InputError
from raycap.matching.matcher import Matcher
from raycap.matching.weights import fill, read_weights
from raycap.models.pixels import Normalise
from raycap.pretrained import Source

RELEASE = "2024.09.27"
CONFIG = "config.yaml"
_WEIGHTS = "vision_model/medimageinsigt-v1.0.0.pt"
_TOKENIZER = "language_model/clip_tokenizer_4.16.2"

# From the checkpoint's names to those of the modules here, in order.
_RENAMES = {
    r"^visual\.": "image_encoder.",
    r"^text\.": "lang_encoder.",
    r"^vision_projection": "image_projection",
    r"^text_projection": "lang_projection",
    r"^image_encoder\.convs\.0\.": "image_encoder.stem.",
    r"^image_encoder\.convs\.(\d+)\.": r"image_encoder.stages.\1.downsample.",
    r"\.(stem|downsample)\.proj\.": r".\1.conv.",
    r"^image_encoder\.blocks\.(\d+)\.": r"image_encoder.stages.\1.blocks.",
    r"^image_encoder\.norms\.": "image_encoder.head.norm.",
    r"\.conv([12])\.fn\.dw\.": r".cpe\1.proj.",
    r"\.(window|channel)_attn\.norm\.": ".norm1.",
    r"\.(window|channel)_attn\.fn\.": ".attn.",
    r"\.ffn\.norm\.": ".norm2.",
    r"\.ffn\.fn\.net\.": ".mlp.",
}
_TEXT_EPSILON = 1e-12


class _TextBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = (nn.LayerNorm(width, _TEXT_EPSILON) for _ in range(2))
        self.attn = nn.MultiheadAttention(width, heads, batch_first=True)
        self.mlp = nn.ModuleDict({"c_fc": nn.Linear(width, 4 * width), "c_proj": nn.Linear(4 * width, width)})

    def forward(self, states: Tensor, padding: Tensor) -> Tensor:
        normed = self.ln_1(states)
        states = states + self.attn(normed, normed, normed, key_padding_mask=padding, need_weights=False)[0]
        wide = self.mlp["c_fc"](self.ln_2(states))
        return states + self.mlp["c_proj"](wide * (1.702 * wide).sigmoid())


class _TextTower(nn.Module):
    """CLIP's text transformer, but every token sees every other."""

    def __init__(self, config: Mapping[str, Any], vocabulary: int) -> None:
        super().__init__()
        width = config["WIDTH"]
        self.token_embedding = nn.Embedding(vocabulary, width)
        self.positional_embedding = nn.Parameter(torch.empty(config["CONTEXT_LENGTH"], width))
        self.resblocks = nn.ModuleList(_TextBlock(width, config["HEADS"]) for _ in range(config["LAYERS"]))
        self.ln_final = nn.LayerNorm(width, _TEXT_EPSILON)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """The state of each text's end token."""
        states = self.token_embedding(tokens) + self.positional_embedding[: tokens.shape[1]]
        for block in self.resblocks:
            states = block(states, mask == 0)
        return self.ln_final(states[torch.arange(len(states)), mask.sum(1) - 1])


class MedImageInsight(Matcher):
    def __init__(self, source: Source) -> None:
        super().__init__()
        folder = _release(source)
        self.tokenizer = CLIPTokenizer.from_pretrained(folder / _TOKENIZER)
        try:
            self._build(yaml.safe_load((folder / CONFIG).read_bytes()))
        except (yaml.YAMLError, KeyError, TypeError) as error:
            raise InputError(f"{folder / CONFIG} is not MedImageInsight's config: {error}.") from error
        weights = {_renamed(name): each for name, each in read_weights(folder / _WEIGHTS).items()}
        fill(self, weights, folder / _WEIGHTS)

    def _build(self, config: Mapping[str, Any]) -> None:
        image, text = config["IMAGE_ENCODER"], config["LANG_ENCODER"]
        shape, width = image["SPEC"], config["UNICL_MODEL"]["DIM_PROJECTION"]
        if text["AUTOGRESSIVE"] or shape["NUM_GROUPS"] != shape["NUM_HEADS"]:
            raise InputError(f"This variant of MedImageInsight is not supported. Use the release {RELEASE}.")
        self.size, self.limit = image["IMAGE_SIZE"][0], text["CONTEXT_LENGTH"]
        self.normalise = Normalise(image["IMAGE_MEAN"], image["IMAGE_STD"], self.size)
        # Without storage, since every weight is about to be replaced.
        with torch.device("meta"):
            self.image_encoder = DaVit(
                depths=shape["DEPTHS"],
                embed_dims=shape["DIM_EMBED"],
                num_heads=shape["NUM_HEADS"],
                window_size=shape["WINDOW_SIZE"],
                down_kernel_size=shape["PATCH_SIZE"][1],
                channel_attn_v2=True,
                named_blocks=True,
                num_classes=0,
            )
            self.lang_encoder = _TextTower(text, self.tokenizer.vocab_size)
            self.image_projection = nn.Parameter(torch.empty(shape["DIM_EMBED"][-1], width))
            self.lang_projection = nn.Parameter(torch.empty(text["WIDTH"], width))

    def image_features(self, pixels: Tensor) -> Tensor:
        return self.image_encoder(self.normalise(pixels)) @ self.image_projection

    def text_features(self, texts: list[str]) -> Tensor:
        tokens = self._tokens(self.tokenizer, texts, self.limit)
        return self.lang_encoder(tokens["input_ids"], tokens["attention_mask"]) @ self.lang_projection


def _release(source: Source) -> Path:
    """The folder with config.yaml: the source itself, or the release inside it."""
    from huggingface_hub import snapshot_download

    root = Path(source.name)
    if not root.exists():
        wanted = [f"{RELEASE}/{name}" for name in (CONFIG, _WEIGHTS, f"{_TOKENIZER}/*")]
        root = Path(snapshot_download(source.name, revision=source.revision, allow_patterns=wanted))
    folder = root / RELEASE if (root / RELEASE).is_dir() else root
    for name in (CONFIG, _WEIGHTS, f"{_TOKENIZER}/vocab.json", f"{_TOKENIZER}/merges.txt"):
        if not (folder / name).is_file():
            raise InputError(f"{source.name} is not MedImageInsight's folder: it has no {RELEASE}/{name}.")
    return folder


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name
