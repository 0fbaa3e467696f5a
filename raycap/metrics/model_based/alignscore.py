"""AlignScore (Zha et al., ACL 2023), from its published Lightning checkpoints."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn
from transformers import RobertaConfig, RobertaModel

from raycap.errors import InputError
from raycap.matching.weights import fill
from raycap.metrics.model_based.batches import LONGEST
from raycap.metrics.model_based.checkpoints import first_file, read_lightning
from raycap.metrics.model_based.entailment import Entailment
from raycap.metrics.model_based.sentences import Splitter
from raycap.models.devices import Device
from raycap.pretrained import Source, load_tokenizer

BASE = "AlignScore-base.ckpt"
_ALIGNED = 0
_HEAD_WIDTH = 64


class Aligner(nn.Module):
    """RoBERTa and the three-way head, under the checkpoint's names."""

    def __init__(self, config: RobertaConfig) -> None:
        super().__init__()
        self.base_model, self.tri_layer = RobertaModel(config), nn.Linear(config.hidden_size, 3)

    def forward(self, **arguments: Tensor) -> Tensor:
        return self.tri_layer(self.base_model(**arguments).pooler_output)


def load_aligner(source: Source) -> Aligner:
    path = _checkpoint(source)
    weights = read_lightning(path)
    try:
        model = Aligner(_config(weights))
    except KeyError as error:
        raise InputError(f"{path} is not an AlignScore checkpoint: it lacks {error}.") from None
    fill(model, weights, str(path))
    return model


def alignscore(model: Aligner, vocabulary: Source, split: Splitter, device: Device) -> Entailment:
    tokenizer = load_tokenizer(vocabulary)
    config = model.base_model.config
    if (len(tokenizer), tokenizer.pad_token_id) != (config.vocab_size, config.pad_token_id):
        raise InputError(
            f"The tokenizer of {vocabulary.name} is not the one that AlignScore was trained with."
        )
    # RoBERTa's positions start at 2.
    longest = min(LONGEST, config.max_position_embeddings - 2)
    return Entailment(model, _ALIGNED, tokenizer, longest, split, device)


def _checkpoint(source: Source) -> Path:
    place = Path(source.name)
    if place.is_file():
        return place
    found = list(place.glob("*.ckpt")) if source.is_folder else []
    return found[0] if len(found) == 1 else first_file(source, BASE)


def _config(weights: Mapping[str, Tensor]) -> RobertaConfig:
    """The checkpoint holds no config, so its shapes give one."""
    words, positions, types = (
        weights[f"base_model.embeddings.{name}_embeddings.weight"]
        for name in ("word", "position", "token_type")
    )
    return RobertaConfig(
        vocab_size=len(words),
        hidden_size=words.shape[1],
        num_hidden_layers=len(
            {key.split(".")[3] for key in weights if key.startswith("base_model.encoder.")}
        ),
        num_attention_heads=max(1, words.shape[1] // _HEAD_WIDTH),
        intermediate_size=len(weights["base_model.encoder.layer.0.intermediate.dense.weight"]),
        max_position_embeddings=len(positions),
        type_vocab_size=len(types),
        layer_norm_eps=1e-5,
    )
