"""Loads a transformers generator: an image-text model, a decoder, or an encoder-decoder."""

from collections.abc import Sequence
from importlib import import_module
from itertools import groupby
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from raycap.errors import InputError
from raycap.extras import needing
from raycap.models.byte_linear import use_int8_weights
from raycap.models.configs import generator_class, transformers_config
from raycap.models.devices import Device
from raycap.models.loading import load_processor, whole_model
from raycap.pretrained import Source, load_tokenizer
from raycap.settings import Quantize
from raycap.thoughts import MARKS


def load_generator(source: Source, device: Device, quantize: Quantize | None = None) -> tuple[Any, Any]:
    """The model, ready on the device, and its processor. A text model's processor is its tokenizer."""
    options: dict[str, Any] = {"dtype": device.dtype}
    if nf4 := quantize == "nf4":
        with needing("nf4", "`quantize: nf4`"):
            import_module("bitsandbytes")
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=device.dtype,
        )
    config = transformers_config(source)
    if config.model_type in ("blip", "blip-2", "instructblip"):
        raise InputError(
            f"{source.name} is a {config.model_type} model, which does not chat. For InstructBLIP, "
            "use the steps `instructblip`, `vision_tokens` and `caption`."
        )
    if (kind := generator_class(config)) is None:
        raise InputError(f"{source.name} is a {config.model_type} model, which writes no text.")
    processor = chat_processor(source)
    # Weights that are to be rounded stay mapped from their files, since the GPU may not hold them whole.
    where = "cpu" if not nf4 and (quantize or device.fp8) else device.where
    model = whole_model(kind, source, apart=True, device_map={"": where}, **options)
    if quantize == "int8":
        use_int8_weights(model, device.where)
    if not nf4:
        return device.serve(model), processor
    # On CPUs with bf16, bitsandbytes repacks a layer in blocks of 64 by 32, and fails on any other size.
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu") and (
            layer.in_features % 64 or layer.out_features % 32
        ):
            layer.support_avx512bf16_for_cpu = False
    # Quantised weights cannot be cast.
    return model.eval(), processor


def chat_processor(source: Source) -> Any:
    config = transformers_config(source)
    sees = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return load_processor(source) if sees else load_tokenizer(source)


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """A chat model ends its turn with a token that either of these may name."""
    listed = model.generation_config.eos_token_id
    ends = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    return [token for token in dict.fromkeys(ends) if token is not None]


def text_of(tokenizer: Any, tokens: Sequence[int], ends: list[int]) -> str:
    """It keeps a thought's marks, even where they are special tokens."""
    size = len(tokenizer)  # An embedding table can be longer than its tokenizer.
    known = [token for token in tokens if token < size and token not in ends]
    names = [name for marks in MARKS for name in (marks.opener, marks.closer)]
    marks = dict(zip(tokenizer.convert_tokens_to_ids(names), names, strict=True))
    marks.pop(tokenizer.unk_token_id, None)
    parts = (
        marks[mark] if mark >= 0 else tokenizer.decode(list(run), skip_special_tokens=True)
        for mark, run in groupby(known, lambda token: token if token in marks else -1)
    )
    return "".join(parts).strip()
