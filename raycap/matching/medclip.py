"""MedCLIP's published Swin checkpoint, without the `medclip` package."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BertConfig, BertModel, BertTokenizer, SwinConfig, SwinModel

from raycap.errors import InputError
from raycap.matching.matcher import Matcher
from raycap.matching.weights import fill, read_weights, under
from raycap.models.loading import whole_model
from raycap.models.pixels import Normalise
from raycap.pretrained import Source, file_of, loading

WEIGHTS = "pytorch_model.bin"
TOKENIZER = "emilyalsentzer/Bio_ClinicalBERT"
MEAN, STD = 0.5862785803043838, 0.27950088968644304
_MAX_TOKENS = 77
_HEAD_WIDTH = 64
_GREY = (0.299, 0.587, 0.114)


class MedClip(Matcher):
    """The checkpoint comes with no config, so the shapes are read from its weights."""

    size = 224

    def __init__(self, source: Source) -> None:
        super().__init__()
        if Path(source.name).suffix == ".zip":
            raise InputError(f"Unzip {source.name}, and name the folder that holds {WEIGHTS}.")
        path = file_of(source, WEIGHTS)
        weights = read_weights(path)
        vision, text = under("vision_model.model.", weights), under("text_model.model.", weights)
        try:
            swin, bert = _swin_config(vision), _bert_config(text)
            width = len(weights["text_model.projection_head.weight"])
        except KeyError as error:
            raise InputError(f"{path} is not MedCLIP's ViT checkpoint: it lacks {error}.") from None
        self.vision = _loaded(SwinModel, swin, vision, path)
        self.text = _loaded(BertModel, bert, text, path, add_pooling_layer=False)
        self.image_head = nn.Linear(self.vision.num_features, width, bias=False)
        self.text_head = nn.Linear(bert.hidden_size, width, bias=False)
        fill(self.image_head, under("vision_model.projection_head.", weights), path)
        fill(self.text_head, under("text_model.projection_head.", weights), path)
        self.normalise = Normalise([MEAN] * 3, [STD] * 3, self.size)
        # The published archive has no vocabulary. A vocab.txt beside the weights spares the download.
        vocabulary = str(path.parent) if (path.parent / "vocab.txt").is_file() else TOKENIZER
        with loading(vocabulary):
            self.tokenizer = BertTokenizer.from_pretrained(vocabulary)

    def image_features(self, pixels: Tensor) -> Tensor:
        grey = (pixels.float() @ torch.tensor(_GREY, device=pixels.device)).round()
        images = self.normalise(grey[..., None].expand(pixels.shape))
        return self.image_head(self.vision(pixel_values=images).pooler_output)

    def text_features(self, texts: list[str]) -> Tensor:
        """MedCLIP's mean takes in the batch's padding. This one is what it gives for a text alone."""
        tokens = self._tokens(self.tokenizer, texts, _MAX_TOKENS)
        states = self.text(**tokens, output_hidden_states=True).hidden_states
        mask = tokens["attention_mask"][..., None]
        return self.text_head(((states[1] + states[2] + states[-1]) * mask).sum(1) / (3 * mask.sum(1)))


def _count(weights: Mapping[str, Tensor], prefix: str) -> int:
    numbered = re.compile(re.escape(prefix) + r"([0-9]+)\.")
    return len({found[1] for name in weights if (found := numbered.match(name))})


def _swin_config(weights: Mapping[str, Tensor]) -> Any:
    width, _, patch, _ = weights["embeddings.patch_embeddings.projection.weight"].shape
    stages = [f"encoder.layers.{stage}.blocks." for stage in range(_count(weights, "encoder.layers."))]
    biases = [weights[f"{stage}0.attention.self.relative_position_bias_table"] for stage in stages]
    return SwinConfig(
        image_size=MedClip.size,
        patch_size=patch,
        embed_dim=width,
        depths=[_count(weights, stage) for stage in stages],
        num_heads=[table.shape[1] for table in biases],
        window_size=(round(len(biases[0]) ** 0.5) + 1) // 2,
    )


def _bert_config(weights: Mapping[str, Tensor]) -> Any:
    vocabulary, width = weights["embeddings.word_embeddings.weight"].shape
    return BertConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        num_hidden_layers=_count(weights, "encoder.layer."),
        num_attention_heads=max(1, width // _HEAD_WIDTH),
        intermediate_size=len(weights["encoder.layer.0.intermediate.dense.weight"]),
        max_position_embeddings=len(weights["embeddings.position_embeddings.weight"]),
    )


def _loaded(kind: Any, config: Any, weights: Mapping[str, Tensor], path: Path, **options: Any) -> Any:
    # `from_pretrained` knows the names that older releases of transformers gave these weights.
    used = {name: each for name, each in weights.items() if not name.startswith("pooler.")}
    return whole_model(
        kind, Source(str(path)), config=config, state_dict=used, dtype=torch.float32, **options
    )
