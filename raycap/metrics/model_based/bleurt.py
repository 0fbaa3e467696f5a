"""BLEURT-20 and its distillations, from the checkpoints that bleurt-pytorch publishes."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from sentencepiece import SentencePieceProcessor
from torch import Tensor
from transformers import RemBertConfig, RemBertForSequenceClassification

from raycap.errors import InputError
from raycap.matching.weights import fill, read_weights
from raycap.metrics.model_based.batches import LONGEST, Tokens, score_each
from raycap.metrics.model_based.checkpoints import first_file
from raycap.metrics.rouge import preprocess
from raycap.metrics.scorer import Scorer
from raycap.models.devices import Device
from raycap.pretrained import Source, loading

_SHAPE = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"),
    *("hidden_act", "max_position_embeddings", "type_vocab_size", "layer_norm_eps"),
)
_RENAMES = {"bleurt.": "rembert.", "embedding_projection": "embedding_hidden_mapping_in"}


def config_of(source: Source) -> dict[str, Any]:
    """transformers knows no model type `bleurt`, so the file is read as it is."""
    with loading(source.name):
        return dict(json.loads(first_file(source, "config.json").read_text()))


class Bleurt(Scorer):
    """The architecture is RemBERT's, under other names."""

    both_empty = 0.0

    def __init__(self, source: Source, device: Device) -> None:
        given = config_of(source)
        if not given.get("embedding_size"):
            raise InputError(
                f"{source.name} is not a BLEURT-20 checkpoint: its config has no embedding_size."
            )
        shape = {name: given[name] for name in _SHAPE if name in given}
        config = RemBertConfig(**shape, input_embedding_size=given["embedding_size"], num_labels=1)
        weights = read_weights(first_file(source, "model.safetensors", "pytorch_model.bin"))
        for old, new in _RENAMES.items():
            weights = {key.replace(old, new): value for key, value in weights.items()}
        model = RemBertForSequenceClassification(config)
        fill(model, weights, source.name)
        self.model, self.device = device.serve(model), device
        self.room = min(LONGEST, config.max_position_embeddings) - 3
        self.pieces = SentencePieceProcessor(model_file=str(first_file(source, "spm.model")))
        self.start, self.separator = self.pieces.piece_to_id(["[CLS]", "[SEP]"])
        if self.pieces.unk_id() in (self.start, self.separator):
            raise InputError(f"The spm.model of {source.name} lacks [CLS] or [SEP].")

    def score(self, captions: Sequence[str], references: Sequence[str]) -> np.ndarray:
        tokens = {text: self.pieces.encode(preprocess(text)) for text in {*captions, *references}}
        pairs = list(zip(references, captions, strict=True))
        place = {pair: index for index, pair in enumerate(dict.fromkeys(pairs))}
        inputs = [self._joined(tokens[reference], tokens[caption]) for reference, caption in place]
        return score_each(self._rate, inputs, 0, self.device)[None, [place[pair] for pair in pairs]]

    def _rate(self, **arguments: Tensor) -> Tensor:
        return self.model(**arguments).logits[:, 0]

    def _joined(self, reference: list[int], caption: list[int]) -> Tokens:
        """The longer text is cut first."""
        reference = reference[: max(self.room - len(caption), (self.room + 1) // 2)]
        first = [self.start, *reference, self.separator]
        second = [*caption[: self.room - len(reference)], self.separator]
        return {"input_ids": first + second, "token_type_ids": [0] * len(first) + [1] * len(second)}
