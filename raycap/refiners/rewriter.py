"""An encoder-decoder that turns drafts into a caption: AUEB's LM-Fuser, and DS4DH's alignment model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional

from raycap.chat.loading import end_tokens, text_of
from raycap.decoding.generators import decode
from raycap.decoding.settings import Decoding
from raycap.errors import InputError
from raycap.metrics.rouge import rouge_l
from raycap.models.configs import transformers_config
from raycap.models.loading import whole_model
from raycap.models.padding import pad
from raycap.pretrained import Source, load_tokenizer
from raycap.records import Candidate
from raycap.refiners.prompts import one_line
from raycap.training.objective import Objective

_IGNORED = -100


class Pair(NamedTuple):
    prompt: list[int]
    target: list[int]
    caption: str


class Rewriter:
    """A token's name in the user's text stays plain text."""

    def __init__(self, source: Source, prompt_tokens: int) -> None:
        if not (config := transformers_config(source)).is_encoder_decoder:
            raise InputError(f"{source.name} is not an encoder-decoder, such as T5 or BART.")
        self.tokenizer = load_tokenizer(source)
        self.model = whole_model(transformers.AutoModelForSeq2SeqLM, source, dtype=torch.float32)
        self.positions: int | None = getattr(config, "max_position_embeddings", None)
        self.prompt_tokens = min(prompt_tokens, self.positions or prompt_tokens)
        self.ends = end_tokens(self.model, self.tokenizer)

    def tokens(self, prompts: Sequence[str]) -> list[list[int]]:
        options = {"truncation": True, "max_length": self.prompt_tokens, "split_special_tokens": True}
        return list(self.tokenizer(list(prompts), **options)["input_ids"])

    def pairs(self, examples: Sequence[tuple[str, str]], limit: int) -> list[Pair]:
        """From prompts and their captions. A caption that is cut has no end token."""
        self._require_room(limit)
        captions, end = [one_line(caption) for _, caption in examples], self.ends[0]
        rows = self.tokenizer(captions, split_special_tokens=True, verbose=False)["input_ids"]
        targets = [[*(token for token in row if token != end), end][:limit] for row in rows]
        return list(map(Pair, self.tokens([prompt for prompt, _ in examples]), targets, captions))

    def inputs(self, prompts: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        tokens, mask = pad(prompts)
        return {"input_ids": tokens, "attention_mask": mask}

    def write(
        self,
        model: Any,
        inputs: dict[str, Tensor],
        settings: Decoding,
        keys: Sequence[int],
        guide: Any = None,
    ) -> list[list[str]]:
        """`model` is `self.model`, or training's whole copy of it."""
        self._require_room(settings.max_tokens)

        def caption(tokens: list[int], score: float) -> str:
            is_cut = len(tokens) >= settings.max_tokens and tokens[-1] not in self.ends
            return Candidate(one_line(text_of(self.tokenizer, tokens, self.ends)), score, is_cut)

        found = decode(model, inputs, settings, keys, self.ends, guide)
        return [[caption(*each) for each in row] for row in found]

    def _require_room(self, tokens: int) -> None:
        if self.positions and tokens > self.positions:
            raise InputError(f"max_tokens is {tokens}, and the model has only {self.positions} positions.")


class RewriterObjective(Objective):
    """Cross-entropy. With `decoding`, it is validated by the ROUGE-L of what it writes."""

    def __init__(self, rewriter: Rewriter, decoding: Decoding | None) -> None:
        super().__init__(rewriter.model)
        self.rewriter, self.decoding, self.decodes = rewriter, decoding or Decoding(), decoding is not None

    def collate(self, inputs: np.ndarray, targets: Sequence[Pair]) -> dict[str, Any]:
        return self.rewriter.inputs([pair.prompt for pair in targets]) | {
            "labels": pad([pair.target for pair in targets], _IGNORED)[0],
            "captions": [pair.caption for pair in targets],
            "rows": inputs.tolist(),
        }

    def weight(self, target: Pair) -> int:
        return len(target.target)

    def size(self, target: Pair) -> float:
        return len(target.prompt) + len(target.target)

    def is_cut(self, target: Pair) -> bool:
        return target.target[-1] != self.rewriter.ends[0]

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor, **_: Any) -> Tensor:
        logits = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            decoder_input_ids=self.model.prepare_decoder_input_ids_from_labels(labels),
            use_cache=False,
        ).logits
        return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")

    def quality(self, model: Any, batch: dict[str, Any]) -> float:
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
        written = self.rewriter.write(model, inputs, self.decoding, batch["rows"])
        return float(rouge_l([row[0] if row else "" for row in written], batch["captions"]).sum())

    def checkpoint_activations(self) -> None:
        self.model.gradient_checkpointing_enable({"use_reentrant": False})
