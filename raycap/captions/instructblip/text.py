"""Prompts and captions to tokens, and back."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from raycap.captions import protocol
from raycap.captions.protocol import MAX_PROMPT_TOKENS
from raycap.errors import InputError
from raycap.models.padding import pad
from raycap.pretrained import require_vocabulary


class Text(protocol.Text):
    """The two tokenizers of an InstructBLIP model."""

    def __init__(self, tokenizer: Any, qformer_tokenizer: Any, config: Any) -> None:
        self.tokenizer, self.qformer_tokenizer = tokenizer, qformer_tokenizer
        self.qformer_limit = config.qformer_config.max_position_embeddings
        # The published Vicuna configs hold wrong end and padding ids. The tokenizer's are right.
        self.ends = [tokenizer.eos_token_id]
        _check_size("language model", tokenizer, config.text_config.vocab_size)
        _check_size("Q-Former", qformer_tokenizer, config.qformer_config.vocab_size)

    def prompts(self, prompts: Sequence[str]) -> dict[str, Tensor]:
        """Each tokenizer cuts at its own limit: the Q-Former's is shorter."""
        options = {"truncation": True, "split_special_tokens": True}
        language = self.tokenizer(list(prompts), max_length=MAX_PROMPT_TOKENS, **options)
        qformer = self.qformer_tokenizer(list(prompts), max_length=self.qformer_limit, **options)
        names = ("prompt", "prompt_mask", "qformer_prompt", "qformer_mask")
        return dict(zip(names, (*pad(language["input_ids"]), *pad(qformer["input_ids"])), strict=True))


def _check_size(part: str, tokenizer: Any, table: int) -> None:
    require_vocabulary(tokenizer)
    # Added tokens such as <image> are never looked up here, and may lie past the table.
    added = set(tokenizer.get_added_vocab().values())
    highest = max(set(tokenizer.get_vocab().values()) - added, default=0)
    if highest >= table:
        raise InputError(
            f"The {part}'s tokenizer gives ids up to {highest}, but its embedding table has {table} rows. "
            "They come from different models."
        )
