"""CheXbert (Smit et al., 2020), which labels a chest X-ray report with CheXpert's 14 observations."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, BertModel

from raycap.errors import InputError
from raycap.matching.weights import fill, read_weights
from raycap.metrics.model_based.batches import by_length, longest_input, padded
from raycap.models.devices import Device
from raycap.pretrained import Source, file_of, load_tokenizer, loading

CHECKPOINT = "chexbert.pth"
_CLASSES = [4] * 13 + [2]
"""Each head's: not mentioned, present, absent and uncertain. The last, "No Finding", has the first two."""
_REPORTED = (1, 3)


class Chexbert(nn.Module):
    def __init__(self, checkpoint: Source, encoder: Source, device: Device) -> None:
        """`encoder` is the BERT that it was trained from, which gives its shape and its tokenizer."""
        super().__init__()
        with loading(encoder.name):
            self.config = AutoConfig.from_pretrained(encoder.name, revision=encoder.revision)
        with loading(checkpoint.name):
            path = file_of(checkpoint, CHECKPOINT)
        weights: Any = read_weights(path).get("model_state_dict")
        if not isinstance(weights, dict):
            raise InputError(f"{path} is no CheXbert checkpoint: it has no model_state_dict.")
        self.bert = BertModel(self.config, add_pooling_layer=False)
        self.linear_heads = nn.ModuleList(nn.Linear(self.config.hidden_size, count) for count in _CLASSES)
        fill(self, {name.removeprefix("module."): each for name, each in weights.items()}, path)
        self.tokenizer, self.device = load_tokenizer(encoder), device
        device.serve(self)

    @torch.no_grad()
    def forward(self, texts: Sequence[str]) -> list[frozenset[Hashable]]:
        """For each text, the heads that find their observation present or uncertain."""
        longest = longest_input(self.tokenizer, self.config)
        tokens = self.tokenizer(list(texts), truncation=True, max_length=longest)["input_ids"]
        found: list[frozenset[Hashable]] = [frozenset()] * len(texts)
        for rows in by_length([*map(len, tokens)], self.device):
            inputs = padded([{"input_ids": tokens[row]} for row in rows], 0, self.device)
            first = self.bert(**inputs).last_hidden_state[:, 0]
            classes = torch.stack([head(first).argmax(1) for head in self.linear_heads], 1).tolist()
            for row, own in zip(rows, classes, strict=True):
                found[row] = frozenset(head for head, each in enumerate(own) if each in _REPORTED)
        return found
