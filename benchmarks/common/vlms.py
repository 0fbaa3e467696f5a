"""Vision-language models with the shapes of MedGemma-4B and Qwen3-VL-8B, and random weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers as hf
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from benchmarks.common.xl import Scale
from raycap.captions.settings import DEFAULT_PROMPT
from raycap.models.devices import Device

_TEMPLATE = (
    "{{ bos_token or '' }}{% for turn in messages %}<turn>{{ turn.role }}\n{% for part in turn.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


class Vlm(NamedTuple):
    name: str
    config: Any
    processor: Any
    side: int

    def built(self, device: Device) -> Any:
        """Every call gives the same weights."""
        torch.manual_seed(0)
        with device.where:
            whole = hf.AutoModelForImageTextToText.from_config(self.config, dtype=device.dtype)
        for name, weight in whole.named_parameters():
            if name.endswith("mm_input_projection_weight"):  # Gemma's starts at zero, which would be blind.
                weight.data.normal_(std=len(weight) ** -0.5)
        return whole

    def saved(self, device: Device, folder: Path) -> str:
        self.built(device).save_pretrained(folder)
        self.processor.save_pretrained(folder)
        return str(folder)


def _tokenizer(texts: Sequence[str], marks: dict[str, str]) -> Any:
    learnt = ByteLevelBPETokenizer()
    common = [f"user\nassistant\n{DEFAULT_PROMPT}"] * 20
    learnt.train_from_iterator([*common, *texts], vocab_size=2000, min_frequency=1, show_progress=False)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(learnt.to_str()),
        bos_token="<s>",
        eos_token="<end>",
        pad_token="<pad>",
        extra_special_tokens=marks | {"turn_token": "<turn>"},
    )


def _language(scale: Scale, tokenizer: Any, *sizes: int) -> dict[str, Any]:
    vocabulary, width, inner, layers, heads, shared, head = sizes
    return {
        "vocab_size": max(vocabulary // (scale.width * scale.depth), len(tokenizer)),
        "hidden_size": width // scale.width,
        "intermediate_size": inner // scale.width,
        "num_hidden_layers": max(2, layers // scale.depth),
        "num_attention_heads": heads,
        "num_key_value_heads": shared,
        "head_dim": head // scale.width,
        **{name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")},
    }


def medgemma(scale: Scale, texts: Sequence[str]) -> Vlm:
    """At a smaller width, its images are smaller by as much."""
    marks = {"boi_token": "<image>", "eoi_token": "</image>", "image_token": "<patch>"}
    tokenizer, side, tokens = _tokenizer(texts, marks), 896 // scale.width, (16 // scale.width) ** 2
    config = hf.Gemma3Config(
        text_config=_language(scale, tokenizer, 262208, 2560, 10240, 34, 8, 4, 256)
        | {"sliding_window": 1024},
        vision_config={
            "hidden_size": 1152 // scale.width,
            "intermediate_size": 4304 // scale.width,
            "num_hidden_layers": max(1, 27 // scale.depth),
            "num_attention_heads": 16 // scale.width,
            "image_size": side,
            "patch_size": 14,
            "vision_use_head": False,
        },
        mm_tokens_per_image=tokens,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()},
    )
    images = hf.Gemma3ImageProcessor(size={"height": side, "width": side})
    processor = hf.Gemma3Processor(images, tokenizer, _TEMPLATE.replace("IMAGE", "<image>"), tokens)
    return Vlm(scale.of("MedGemma-4B's shape"), config, processor, side)


def qwen(scale: Scale, texts: Sequence[str]) -> Vlm:
    marks = {
        f"{name}_token": f"<|{name}{'_pad' * (name in ('image', 'video'))}|>"
        for name in ("vision_start", "vision_end", "image", "video")
    }
    tokenizer, side, depth = (
        _tokenizer(texts, marks),
        64 if scale.width > 1 else 448,
        max(3, 27 // scale.depth),
    )
    language, pairs = _language(scale, tokenizer, 151936, 4096, 12288, 36, 32, 8, 128), 20 // scale.width
    sections = [language["head_dim"] // 2 - 2 * pairs, pairs, pairs]
    config = hf.Qwen3VLConfig(
        text_config=language
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": sections}},
        vision_config={
            "hidden_size": 1152 // scale.width,
            "intermediate_size": 4304 // scale.width,
            "depth": depth,
            "num_heads": 16 // scale.width,
            "out_hidden_size": language["hidden_size"],
            "deepstack_visual_indexes": [8, 16, 24] if depth == 27 else [0],
        },
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()},
    )
    processor = hf.Qwen3VLProcessor(
        hf.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": side**2, "longest_edge": side**2}),
        tokenizer,
        hf.Qwen3VLVideoProcessor(),
        chat_template=_TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>"),
    )
    return Vlm(scale.of("Qwen3-VL-8B's shape"), config, processor, side)
