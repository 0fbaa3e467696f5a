"""The share of the slots that a GPU computes in decoding that hold a live caption, at real captions' lengths.

It counts, and times nothing. The engine runs as on a GPU, with a stand-in model that ends each row in time.
"""

from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks.common.inputs import SOURCE, captions
from raycap.decoding import engine
from raycap.decoding.decoder_only.passes import Prompts
from raycap.decoding.decoder_only.prefill import Embedded
from raycap.decoding.decoder_only.stepper import SlotStepper
from raycap.decoding.search import search
from raycap.decoding.settings import Decoding

TOKENIZER, END, LIMIT, CAPTIONS = "HuggingFaceTB/SmolVLM-256M-Instruct", 1, 128, 1024
WHOLE_BATCH = 256


class _Scripted(SlotStepper):
    def __init__(self, model: Any, lengths: np.ndarray) -> None:
        prompts = Prompts(torch.zeros(len(lengths), 2, 4), torch.ones(len(lengths), 2, dtype=torch.long))
        super().__init__(model.model, model.lm_head, Embedded(model.model, prompts), [END], lambda step: list)
        self.lengths, self.own, self.computed = lengths, lengths[:0], 0

    def admit(self) -> int:
        first, count = len(self.lengths) - self.waiting, super().admit()
        self.own = np.concatenate([self.own, self.lengths[first : first + count]])
        return count

    def step(self, tokens: Tensor) -> Tensor:
        self.computed += self.size * bool(self.written.any())
        logits = super().step(tokens)
        logits[..., END] = torch.tensor(np.where(self.written < self.own, -1e4, 1e4))[:, None]
        return logits

    def keep(self, rows: np.ndarray) -> None:
        super().keep(rows)
        self.own = self.own[rows]


def live_share(lengths: np.ndarray, batch: int, beams: int) -> float:
    """Of a worker that has decoded a batch before. A caption's first token comes from its prompt's pass."""
    shape: Any = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
    model, computed = LlamaForCausalLM(LlamaConfig(vocab_size=16, **shape)).requires_grad_(False), []
    with patch.object(engine, "lag_on", lambda device: 1):
        for part in (lengths[:batch], *lengths.reshape(-1, batch)):
            found = search(
                stepper := _Scripted(model, part), Decoding(beams=beams, max_tokens=LIMIT), range(batch)
            )
            assert [len(row[0].tokens) for row in found] == part.tolist()
            computed.append(stepper.computed)
    return round(float((lengths - 1).sum() / sum(computed[1:])), 3)


def measure() -> dict[str, Any]:
    tokens = AutoTokenizer.from_pretrained(TOKENIZER)(captions(CAPTIONS), add_special_tokens=False)[
        "input_ids"
    ]
    lengths = np.minimum([len(each) + 1 for each in tokens], LIMIT)
    steps = lengths.reshape(-1, WHOLE_BATCH) - 1
    return {
        "mean_tokens": round(float(lengths.mean()), 1),
        "one_graph_for_a_whole_batch": round(float(steps.sum() / (WHOLE_BATCH * steps.max(1).sum())), 3),
        "by_beams_and_batch": {
            beams: {batch: live_share(lengths, batch, beams) for batch in (256, 512, 1024)}
            for beams in (1, 3)
        },
        "inputs": SOURCE,
    }
