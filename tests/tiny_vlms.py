"""A tiny model of each vision-language family, with random weights, and a template of that family's shape."""

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.tiny_models import END, HEADS, WIDTH, _decoder, _save, _tokenizer

SIDE = 32
TEXTS = [
    "Write the caption of this radiology image.",
    "Axial CT scan of the head with a nodule. Chest X-ray.",
]
_VISION = {
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
}
_PATCHED = _VISION | {"image_size": SIDE, "patch_size": 8}


def _template(opening, image, closing, cue, start=""):
    """`opening` and `cue` may hold the word ROLE."""
    return (
        f"{start}{{% for turn in messages %}}{{{{ {opening!r}.replace('ROLE', turn.role) }}}}"
        f"{{% for part in turn.content %}}{{{{ {image!r} if part.type == 'image' else part.text }}}}"
        "{% endfor %}"
        f"{{{{ {closing!r} }}}}{{% endfor %}}{{% if add_generation_prompt %}}{{{{ {cue!r} }}}}{{% endif %}}"
    )


def _idefics(folder, family, **options):
    special = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
    tokenizer = _tokenizer(TEXTS, "<s> $A", special, pad_token="<pad>")
    image, end = tokenizer.convert_tokens_to_ids(["<image>", "<end_of_utterance>"])
    text, more = _decoder(tokenizer) | {"eos_token_id": end}, {"scale_factor": 2}
    sizes = {"size": {"longest_edge": 2 * SIDE}, "max_image_size": {"longest_edge": SIDE}}
    if family == "Idefics2":
        sizes, text = {"size": {"shortest_edge": 16, "longest_edge": SIDE}}, text | {"sliding_window": 12}
        resampler = {"resampler_n_latents": 4, "resampler_depth": 1, "resampler_n_heads": HEADS}
        resampler |= {"hidden_size": WIDTH, "resampler_head_dim": 8, "initializer_range": WIDTH**-0.5}
        more = {"perceiver_config": resampler}
    config = getattr(transformers, f"{family}Config")(
        vision_config=_PATCHED | {"initializer_range": 0.2},
        text_config=text | {"model_type": "mistral" if family == "Idefics2" else "llama"},
        image_token_id=image,
        pad_token_id=0,
        **more,
    )
    tokenizer.eos_token = "<end_of_utterance>"
    processor = getattr(transformers, f"{family}Processor")(
        getattr(transformers, f"{family}ImageProcessor")(**sizes),
        tokenizer,
        image_seq_len=4,
        chat_template=_template("ROLE: ", "<image>", "<end_of_utterance>\n", "assistant:"),
        **options,
    )
    return _save(folder, getattr(transformers, f"{family}ForConditionalGeneration"), config, processor)


def _gemma3(folder):
    marks = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    special = [*marks.values(), "<start_of_turn>", "<end_of_turn>"]
    tokenizer = _tokenizer(TEXTS, "<s> $A", special, pad_token="<pad>", extra_special_tokens=marks)
    boi, eoi, image, _, end = tokenizer.convert_tokens_to_ids(special)
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12, "head_dim": 8}
    config = transformers.Gemma3Config(
        vision_config=_PATCHED | {"vision_use_head": False},
        text_config=_decoder(tokenizer) | layers | {"eos_token_id": [END, end], "query_pre_attn_scalar": 5},
        mm_tokens_per_image=4,
        boi_token_index=boi,
        eoi_token_index=eoi,
        image_token_index=image,
    )

    def build(config):
        model = transformers.Gemma3ForConditionalGeneration(config)
        # It starts at zero, which would make the model blind.
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=WIDTH**-0.5)
        return model

    template = _template(
        "<start_of_turn>ROLE\n", "<start_of_image>", "<end_of_turn>\n", "<start_of_turn>assistant\n", "<s>"
    )
    images = transformers.Gemma3ImageProcessor(size={"height": SIDE, "width": SIDE})
    return _save(folder, build, config, transformers.Gemma3Processor(images, tokenizer, template, 4))


def _qwen(folder, family, vision, rope=None):
    special = [
        "<|vision_start|>",
        "<|vision_end|>",
        "<|image_pad|>",
        "<|video_pad|>",
        "<|im_start|>",
        "<|im_end|>",
    ]
    tokenizer = _tokenizer(TEXTS, "$A", special, pad_token="<pad>")
    tokenizer.eos_token = "<|im_end|>"
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]} | (rope or {})
    text = _decoder(tokenizer) | {"rope_parameters": rope, "eos_token_id": tokenizer.eos_token_id}
    config = getattr(transformers, f"{family}Config")(
        vision_config={
            "depth": 2,
            "num_heads": HEADS,
            "patch_size": 4,
            "hidden_size": WIDTH,
            "initializer_range": 0.2,
        }
        | vision,
        text_config=text | ({"head_dim": 8} if family == "Qwen3VL" else {}),
        **dict(zip(names, tokenizer.convert_tokens_to_ids(special), strict=False)),
    )
    processor = getattr(transformers, f"{family}Processor")(
        transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 64**2}),
        tokenizer,
        (transformers.Qwen3VLVideoProcessor if family == "Qwen3VL" else transformers.Qwen2VLVideoProcessor)(),
        chat_template=_template(
            "<|im_start|>ROLE\n",
            "<|vision_start|><|image_pad|><|vision_end|>",
            "<|im_end|>\n",
            "<|im_start|>assistant\n",
        ),
    )
    return _save(folder, getattr(transformers, f"{family}ForConditionalGeneration"), config, processor)


def _word_pieces(model, trainer, template, special, **options):
    pieces = Tokenizer(model)
    is_bert = isinstance(model, models.WordPiece)
    pieces.pre_tokenizer = pre_tokenizers.BertPreTokenizer() if is_bert else pre_tokenizers.Metaspace()
    pieces.decoder = decoders.WordPiece() if is_bert else decoders.Metaspace()
    letters = [chr(code) for code in range(33, 127)]
    pieces.train_from_iterator(
        [*TEXTS, " ".join(2 * letter for letter in letters), "\n"],
        trainer(
            vocab_size=400, special_tokens=["<pad>", "</s>", "<s>", "<unk>", *special], show_progress=False
        ),
    )
    pieces.post_processor = processors.TemplateProcessing(template, special_tokens=[("</s>", 1), ("<s>", 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces, pad_token="<pad>", unk_token="<unk>", **options
    )


def _llava(folder):
    """As LLaVA 1.5: its tokenizer puts a space before a text, and its template closes no turn."""
    names = {"bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = _word_pieces(
        models.BPE(unk_token="<unk>"), trainers.BpeTrainer, "<s> $A", ["<image>"], **names
    )
    config = transformers.LlavaConfig(
        vision_config=_PATCHED | {"model_type": "clip_vision_model"},
        text_config=_decoder(tokenizer) | {"model_type": "llama"},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": SIDE}, crop_size=SIDE),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        chat_template=_template("ROLE: ", "<image>\n", " ", "assistant:"),
        num_additional_image_tokens=1,
    )
    return _save(folder, transformers.LlavaForConditionalGeneration, config, processor)


def _blip(folder):
    tokenizer = _word_pieces(
        models.WordPiece(unk_token="<unk>"), trainers.WordPieceTrainer, "<s> $A </s>", []
    )
    text = _decoder(tokenizer) | {
        "encoder_hidden_size": WIDTH,
        "sep_token_id": END,
        "max_position_embeddings": 256,
    }
    config = transformers.BlipConfig(
        text_config=text, vision_config=_PATCHED | {"initializer_range": 0.2}, initializer_range=WIDTH**-0.5
    )
    images = transformers.BlipImageProcessor(size={"height": SIDE, "width": SIDE})
    return _save(
        folder,
        transformers.BlipForConditionalGeneration,
        config,
        transformers.BlipProcessor(images, tokenizer),
    )


_MERGED = {"intermediate_size": WIDTH, "out_hidden_size": WIDTH}
FAMILIES = {
    "idefics2": lambda folder: _idefics(folder, "Idefics2"),
    "idefics3": lambda folder: _idefics(folder, "Idefics3"),
    "smolvlm": lambda folder: _idefics(
        folder, "SmolVLM", video_processor=transformers.SmolVLMVideoProcessor()
    ),
    "gemma3": _gemma3,
    "qwen2_vl": lambda folder: _qwen(folder, "Qwen2VL", {"embed_dim": WIDTH}),
    "qwen2_5_vl": lambda folder: _qwen(
        folder, "Qwen2_5_VL", _MERGED | {"window_size": 16, "fullatt_block_indexes": [1]}
    ),
    "qwen3_vl": lambda folder: _qwen(
        folder, "Qwen3VL", _MERGED | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    ),
    "llava": _llava,
    "blip": _blip,
}


def tiny_vlm(family, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / f"tiny-{family}"
    return str(folder if folder.exists() else FAMILIES[family](folder))
