"""A tiny InstructBLIP with random weights, for the demo and for trying a job out."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    BlipImageProcessor,
    InstructBlipVisionConfig,
    InstructBlipVisionModel,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    T5Config,
    T5ForConditionalGeneration,
)

from raycap.captions.instructblip.assemble import save_instructblip
from raycap.captions.settings import QFormer

HEADS = 4
VOCABULARY = 2000


def save_tiny(
    texts: Iterable[str], language: Literal["t5", "llama"], width: int, size: int, folder: Path
) -> None:
    """Its tokenizer is learnt from `texts`, so nothing is downloaded. It has no dropout."""
    tokenizer = learnt_tokenizer(texts, "$A </s>" if language == "t5" else "<s> $A")
    tower = InstructBlipVisionModel(
        InstructBlipVisionConfig(
            hidden_size=width,
            intermediate_size=2 * width,
            num_hidden_layers=1,
            num_attention_heads=HEADS,
            image_size=size,
            patch_size=size // 8,
            initializer_range=0.02,
        )
    )
    # Strong enough that a token tells where its patch is, as well as what is in it.
    tower.embeddings.position_embedding.data.normal_(std=0.1)
    images = BlipImageProcessor(
        size={"height": size, "width": size}, image_mean=[0.3] * 3, image_std=[0.3] * 3
    )
    qformer = QFormer(heads=HEADS, head_width=width // HEADS, dropout=0.0)
    # One more row is for the <image> token, which the processor adds.
    config = language_config(language, len(tokenizer) + 1, width)
    model = (T5ForConditionalGeneration if language == "t5" else LlamaForCausalLM)(config)
    save_instructblip(tower, images, model, tokenizer, qformer, folder)


def learnt_tokenizer(texts: Iterable[str], template: str) -> Any:
    special = ["<pad>", "</s>", "<unk>", "<s>"]
    pieces = Tokenizer(models.BPE(unk_token="<unk>"))
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    pieces.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=special, show_progress=False)
    )
    pieces.post_processor = processors.TemplateProcessing(template, special_tokens=[("</s>", 1), ("<s>", 3)])
    return PreTrainedTokenizerFast(
        tokenizer_object=pieces, pad_token="<pad>", eos_token="</s>", unk_token="<unk>", bos_token="<s>"
    )


def language_config(language: str, vocabulary: int, width: int) -> Any:
    if language == "t5":
        return T5Config(
            vocab_size=vocabulary,
            d_model=width,
            d_kv=width // HEADS,
            d_ff=2 * width,
            num_layers=2,
            num_heads=HEADS,
            dropout_rate=0.0,
            feed_forward_proj="gated-gelu",
            decoder_start_token_id=0,
        )
    return LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        initializer_range=width**-0.5,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=3,
    )
