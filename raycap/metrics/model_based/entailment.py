"""How well a reference supports a caption, sentence by sentence: AlignScore's `nli_sp`, on any NLI head."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from raycap.errors import InputError
from raycap.metrics.model_based.batches import Tokens, longest_input, score_each
from raycap.metrics.model_based.sentences import Splitter, plain_splitter
from raycap.metrics.scorer import Scorer
from raycap.models.configs import transformers_config
from raycap.models.devices import Device
from raycap.models.loading import whole_model
from raycap.pretrained import Source, load_tokenizer

CHUNK_WORDS = 350


class Entailment(Scorer):
    def __init__(
        self, model: nn.Module, label: int, tokenizer: Any, longest: int, split: Splitter, device: Device
    ) -> None:
        """`model` gives class logits for a pair of texts, and `label` is the class of support."""
        self.model, self.label, self.device = device.serve(model), label, device
        self.tokenizer, self.longest, self.split = tokenizer, longest, split

    def score(self, captions: Sequence[str], references: Sequence[str]) -> np.ndarray:
        """The mean over the caption's sentences of their best support from any chunk of the reference."""
        claims = {text: self.split(text) or [text] for text in set(captions)}
        contexts = {text: self._chunks(text) for text in set(references)}
        place: dict[tuple[str, str], int] = {}
        grids = [
            [
                [place.setdefault((chunk, claim), len(place)) for claim in claims[own]]
                for chunk in contexts[true]
            ]
            for own, true in zip(captions, references, strict=True)
        ]
        inputs = [self._joined(*pair) for pair in place]
        support = score_each(self._support, inputs, self.tokenizer.pad_token_id or 0, self.device)
        return np.array([[support[np.array(grid)].max(0).mean() for grid in grids]])

    def _support(self, **arguments: Tensor) -> Tensor:
        output = self.model(**arguments)
        return getattr(output, "logits", output).float().softmax(-1)[:, self.label]

    def _chunks(self, reference: str) -> list[str]:
        sentences = self.split(reference) or [""]
        size = max(1, len(sentences) // (len(reference.split()) // CHUNK_WORDS + 1))
        return [" ".join(sentences[start : start + size]) for start in range(0, len(sentences), size)]

    def _joined(self, chunk: str, claim: str) -> Tokens:
        """Only the reference is cut, unless the claim alone is too long."""
        alone = self.tokenizer(claim, add_special_tokens=False, verbose=False)["input_ids"]
        fits = len(alone) + self.tokenizer.num_special_tokens_to_add(pair=True) < self.longest
        options = {"truncation": "only_first" if fits else "longest_first", "max_length": self.longest}
        encoded = self.tokenizer([chunk], [claim], return_attention_mask=False, **options)
        return {name: values[0] for name, values in encoded.items()}


def load_nli(source: Source, device: Device) -> Entailment:
    config = transformers_config(source)
    tokenizer = load_tokenizer(source)
    labels = [index for index, name in config.id2label.items() if name.lower().startswith("entail")]
    if len(labels) != 1:
        raise InputError(f"{source.name} is not an NLI model: none of its labels is 'entailment'.")
    model = whole_model(AutoModelForSequenceClassification, source, config=config, dtype=torch.float32)
    return Entailment(model, labels[0], tokenizer, longest_input(tokenizer, config), plain_splitter(), device)
