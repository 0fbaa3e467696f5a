"""Builds a transformers InstructBLIP from a vision tower, a language model and a new Q-Former."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    BlipImageProcessor,
    InstructBlipConfig,
    InstructBlipForConditionalGeneration,
    InstructBlipProcessor,
    InstructBlipQFormerConfig,
    InstructBlipVisionConfig,
    InstructBlipVisionModel,
)

from raycap.captions.settings import QFormer
from raycap.errors import InputError
from raycap.models.configs import transformers_config
from raycap.models.loading import BESIDE_VISION, image_processor_of, whole_model
from raycap.pretrained import Source, load_tokenizer


def assemble(vision: Source, language: Source, qformer: QFormer, size: int, folder: Path) -> None:
    """Save a model made of pretrained parts. Its Q-Former is random, so it must be trained before use."""
    encoder = whole_model(AutoModel, vision, BESIDE_VISION, dtype=torch.float32)
    statistics = image_processor_of(vision)
    loader = (
        AutoModelForSeq2SeqLM if transformers_config(language).is_encoder_decoder else AutoModelForCausalLM
    )
    language_model = whole_model(loader, language, dtype=torch.float32)
    tokenizer = load_tokenizer(language)
    images = BlipImageProcessor(
        size={"height": size, "width": size}, image_mean=statistics.image_mean, image_std=statistics.image_std
    )
    save_instructblip(as_tower(encoder, size), images, language_model, tokenizer, qformer, folder)


def save_instructblip(
    tower: Any, images: Any, language_model: Any, tokenizer: Any, qformer: QFormer, folder: Path
) -> None:
    """Join the parts. The Q-Former reads the prompt with the language model's tokenizer."""
    processor = InstructBlipProcessor(images, tokenizer, tokenizer, num_query_tokens=qformer.queries)
    if len(tokenizer) > language_model.config.vocab_size:
        language_model.resize_token_embeddings(len(tokenizer))
    width = qformer.heads * qformer.head_width
    config = InstructBlipConfig(
        vision_config=tower.config,
        text_config=language_model.config,
        qformer_config=InstructBlipQFormerConfig(
            vocab_size=len(tokenizer),
            hidden_size=width,
            intermediate_size=4 * width,
            num_hidden_layers=qformer.layers,
            num_attention_heads=qformer.heads,
            cross_attention_frequency=1,
            hidden_dropout_prob=qformer.dropout,
            attention_probs_dropout_prob=qformer.dropout,
            # BERT's 0.02 suits a width of 768. At that scale a narrow Q-Former passes on little of the image.
            initializer_range=width**-0.5,
        ),
        num_query_tokens=qformer.queries,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    model = InstructBlipForConditionalGeneration(config)
    # Assigned whole: a T5 built from its config ties the output layer, which Flan-T5's weights do not.
    model.vision_model, model.language_model = tower, language_model
    with torch.no_grad():
        model.query_tokens.normal_(std=0.02)
        spread = language_model.get_input_embeddings().weight.std()
        model.language_projection.weight.normal_(std=float(spread) * width**-0.5)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def as_tower(encoder: Any, size: int) -> Any:
    """The same function as a ViT or DINOv2 encoder, in InstructBLIP's own vision class."""
    config = encoder.config
    if config.model_type not in ("vit", "dinov2") or getattr(config, "use_swiglu_ffn", False):
        raise InputError(
            f"A vision tower must be a ViT, or a DINOv2 below giant size, not {config.model_type}."
        )
    if size % config.patch_size:
        raise InputError(
            f"The size {size} is not a multiple of the vision tower's patch, {config.patch_size}."
        )
    embeddings = encoder.embeddings
    patches = torch.zeros(1, (size // config.patch_size) ** 2 + 1, config.hidden_size)
    weights = {
        "embeddings.class_embedding": embeddings.cls_token,
        "embeddings.position_embedding": embeddings.interpolate_pos_encoding(patches, size, size),
        **_named("embeddings.patch_embedding", embeddings.patch_embeddings.projection),
        **_named("post_layernorm", encoder.layernorm),
    }
    layers = next(each for each in encoder.modules() if isinstance(each, torch.nn.ModuleList))
    for index, layer in enumerate(layers):
        weights |= {f"encoder.layers.{index}.{name}": each for name, each in _layer_weights(layer).items()}
    tower = InstructBlipVisionModel(
        InstructBlipVisionConfig(
            hidden_size=config.hidden_size,
            intermediate_size=len(weights["encoder.layers.0.mlp.fc1.bias"]),
            num_hidden_layers=len(layers),
            num_attention_heads=config.num_attention_heads,
            image_size=size,
            patch_size=config.patch_size,
            hidden_act=config.hidden_act,
            layer_norm_eps=config.layer_norm_eps,
        )
    )
    tower.load_state_dict(weights)
    return tower


def _layer_weights(layer: Any) -> dict[str, Tensor]:
    # Found by role and order, because their names differ between models and transformers releases.
    linear = [each for each in layer.modules() if isinstance(each, torch.nn.Linear)]
    query, key, value, out, widen, narrow = linear
    first_norm, second_norm = (each for each in layer.modules() if isinstance(each, torch.nn.LayerNorm))
    scales = [each for name, each in layer.named_parameters() if name.endswith("lambda1")] or [None, None]
    return {
        "self_attn.qkv.weight": torch.cat([each.weight for each in (query, key, value)]),
        "self_attn.qkv.bias": torch.cat([each.bias for each in (query, key, value)]),
        **_named("self_attn.projection", out, scales[0]),
        **_named("mlp.fc1", widen),
        **_named("mlp.fc2", narrow, scales[1]),
        **_named("layer_norm1", first_norm),
        **_named("layer_norm2", second_norm),
    }


def _named(name: str, module: Any, scale: Tensor | None = None) -> dict[str, Tensor]:
    """DINOv2 scales each branch's output by channel, which folds into the branch's last layer."""
    if scale is None:
        return {f"{name}.weight": module.weight, f"{name}.bias": module.bias}
    return {f"{name}.weight": module.weight * scale[:, None], f"{name}.bias": module.bias * scale}
