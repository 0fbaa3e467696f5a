"""InstructBLIP with Flan-T5-XL and random weights: at full size, or smaller in the same proportions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import (
    BlipImageProcessor,
    InstructBlipConfig,
    InstructBlipForConditionalGeneration,
    T5Config,
    T5ForConditionalGeneration,
)

from raycap.captions.captioner import Captioner
from raycap.captions.instructblip.recipes import apply_recipe
from raycap.captions.instructblip.text import Text
from raycap.captions.instructblip.tiny import learnt_tokenizer
from raycap.captions.instructblip.tower import Tower
from raycap.captions.settings import DEFAULT_PROMPT, Lora
from raycap.models.devices import Device

QUERIES = 32


class Scale(NamedTuple):
    """Divisors. The vocabularies shrink by both, as every other part's work does."""

    width: int
    depth: int

    def of(self, model: str) -> str:
        size = "" if self == FULL else f", at 1/{self.width} of the width and 1/{self.depth} of the depth"
        return f"{model} with random weights{size}"

    def __str__(self) -> str:
        return self.of("InstructBLIP-Flan-T5-XL")


FULL = Scale(1, 1)
ON_CPUS = Scale(4, 3)


def t5_config(scale: Scale, least_vocabulary: int = 0) -> Any:
    return T5Config(
        vocab_size=max(32128 // (scale.width * scale.depth), least_vocabulary),
        d_model=2048 // scale.width,
        d_kv=64,
        d_ff=5120 // scale.width,
        num_layers=24 // scale.depth,
        num_heads=32 // scale.width,
        dropout_rate=0.0,
        feed_forward_proj="gated-gelu",
        tie_word_embeddings=False,
        decoder_start_token_id=0,
    )


def flan_t5(config: Any) -> Any:
    model = T5ForConditionalGeneration(config)
    # Flan-T5 has an output layer of its own, which a model built from a config lacks.
    model.lm_head.weight = torch.nn.Parameter(
        torch.randn_like(model.shared.weight) * 2 * config.d_model**-0.5
    )
    return model


class Parts(NamedTuple):
    """One set of weights, as transformers holds it and as raycap does. A recipe trains some."""

    whole: Any
    tower: Tower
    captioner: Captioner

    def embedded(self, tokens: torch.Tensor) -> torch.Tensor:
        """What the language model reads of cached vision tokens, through transformers' modules alone."""
        text, whole = self.captioner.text.prompts([DEFAULT_PROMPT] * len(tokens)), self.whole
        prompt, qformer_prompt = (text[name].to(tokens.device) for name in ("prompt", "qformer_prompt"))
        answers = whole.qformer(
            input_ids=qformer_prompt,
            query_embeds=whole.query_tokens.expand(len(tokens), -1, -1),
            encoder_hidden_states=tokens.to(whole.dtype),
        ).last_hidden_state[:, :QUERIES]
        return torch.cat([whole.language_projection(answers), whole.get_input_embeddings()(prompt)], 1)


def instructblip(scale: Scale, captions: Sequence[str], device: Device, lora: Lora | None = None) -> Parts:
    """Every call gives the same weights. There is no dropout, so that both sides' losses can be compared."""
    tokenizer, (width, depth) = learnt_tokenizer([DEFAULT_PROMPT] * 20 + list(captions), "$A </s>"), scale
    language = t5_config(scale, len(tokenizer) + 1)
    config = InstructBlipConfig(
        vision_config={
            "hidden_size": 1408 // width,
            "intermediate_size": 6144 // width,
            "num_hidden_layers": 39 // depth,
            "num_attention_heads": 16 // width,
            "initializer_range": 0.02,
        },
        qformer_config={
            "vocab_size": max(30523 // (width * depth), len(tokenizer)),
            "hidden_size": 768 // width,
            "intermediate_size": 3072 // width,
            "num_hidden_layers": 12 // depth,
            "num_attention_heads": max(1, 12 // width),
            "hidden_dropout_prob": 0.0,
            "attention_probs_dropout_prob": 0.0,
        },
        text_config=language,
        num_query_tokens=QUERIES,
        image_token_index=language.vocab_size - 1,
    )
    torch.manual_seed(0)
    with device.where:
        whole = InstructBlipForConditionalGeneration(config)
        whole.language_model = flan_t5(language)
        whole.query_tokens.data.normal_(std=0.02)
    tower = device.serve(Tower(whole.to(device.dtype).vision_model, BlipImageProcessor(), torch.float16))
    captioner = Captioner(whole, Text(tokenizer, tokenizer, config))
    apply_recipe(captioner, "lora" if lora else "aueb", lora or Lora())
    return Parts(whole, tower, captioner)
