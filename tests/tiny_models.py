"""Tiny models with random weights, saved as transformers folders. Tokenizers are learnt from `texts`."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from raycap.refiners import prompts

WIDTH, HEADS = 32, 4
PAD, END, START = 0, 1, 2
_PROMPTS = [text for name, text in vars(prompts).items() if name.isupper() and isinstance(text, str)]

_LLAMA_TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role }}: {{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_IDEFICS2_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_llama(folder, texts):
    """A chat model whose turns end with a token of their own, and which has no padding token."""
    tokenizer = _tokenizer(texts, "<s> $A", ["<|end|>"], chat_template=_LLAMA_TEMPLATE)
    ends = [END, tokenizer.convert_tokens_to_ids("<|end|>")]
    config = transformers.LlamaConfig(**_decoder(tokenizer) | {"eos_token_id": ends})
    return _save(folder, transformers.LlamaForCausalLM, config, tokenizer)


def save_idefics2(folder, texts):
    special = ["<fake_token_around_image>", "<image>", "<end_of_utterance>"]
    tokenizer = _tokenizer(texts, "<s> $A", special, pad_token="<pad>")
    images = transformers.Idefics2ImageProcessor(
        size={"shortest_edge": 16, "longest_edge": 32}, do_image_splitting=True
    )
    config = transformers.Idefics2Config(
        vision_config={
            "hidden_size": WIDTH,
            "intermediate_size": WIDTH,
            "num_hidden_layers": 1,
            "num_attention_heads": HEADS,
            "image_size": 32,
            "patch_size": 8,
        },
        perceiver_config={
            "hidden_size": WIDTH,
            "resampler_n_latents": 4,
            "resampler_depth": 1,
            "resampler_n_heads": HEADS,
            "resampler_head_dim": WIDTH // HEADS,
            "num_key_value_heads": HEADS,
            "initializer_range": WIDTH**-0.5,
        },
        text_config={"model_type": "mistral", **_decoder(tokenizer)},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
    )
    processor = transformers.Idefics2Processor(images, tokenizer, 4, _IDEFICS2_TEMPLATE)
    return _save(folder, transformers.Idefics2ForConditionalGeneration, config, processor)


def save_llava(folder, texts):
    tokenizer = _tokenizer(texts, "<s> $A", ["<image>", "<end_of_utterance>"], pad_token="<pad>")
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    vision = {
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 2,
        "num_attention_heads": HEADS,
    }
    config = transformers.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8, **vision},
        text_config={"model_type": "llama", **_decoder(tokenizer)},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    processor = transformers.LlavaProcessor(
        images,
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        chat_template=_IDEFICS2_TEMPLATE,
        num_additional_image_tokens=1,
    )
    return _save(folder, transformers.LlavaForConditionalGeneration, config, processor)


def save_t5(folder, texts):
    tokenizer = _tokenizer(texts, "$A </s>", pad_token="<pad>")
    config = transformers.T5Config(
        vocab_size=len(tokenizer),
        d_model=WIDTH,
        d_kv=WIDTH // HEADS,
        d_ff=2 * WIDTH,
        num_layers=1,
        num_heads=HEADS,
        dropout_rate=0.0,
        feed_forward_proj="gated-gelu",
        decoder_start_token_id=PAD,
    )
    return _save(folder, transformers.T5ForConditionalGeneration, config, tokenizer)


def save_bart(folder, texts):
    tokenizer = _tokenizer(texts, "<s> $A </s>", pad_token="<pad>")
    sizes = {"layers": 1, "attention_heads": HEADS, "ffn_dim": 2 * WIDTH}
    config = transformers.BartConfig(
        vocab_size=len(tokenizer),
        d_model=WIDTH,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        max_position_embeddings=256,
        dropout=0.0,
        init_std=WIDTH**-0.5,
        pad_token_id=PAD,
        bos_token_id=START,
        eos_token_id=END,
        decoder_start_token_id=END,
        forced_eos_token_id=None,
    )
    return _save(folder, transformers.BartForConditionalGeneration, config, tokenizer)


def _decoder(tokenizer):
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": WIDTH,
        "intermediate_size": 2 * WIDTH,
        "num_hidden_layers": 2,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS // 2,
        "max_position_embeddings": 2048,
        "initializer_range": WIDTH**-0.5,
        "pad_token_id": PAD,
        "bos_token_id": START,
        "eos_token_id": END,
    }


def _tokenizer(texts, template, special=(), **options):
    """Byte-level, so that it can spell any text."""
    pieces = Tokenizer(models.BPE())
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1000,
        special_tokens=["<pad>", "</s>", "<s>", *special],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    pieces.train_from_iterator([*_PROMPTS, *texts], trainer)
    pieces.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("</s>", END), ("<s>", START)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces, eos_token="</s>", bos_token="<s>", **options
    )


def _save(folder, kind, config, processor):
    transformers.logging.disable_progress_bar()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        kind(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
