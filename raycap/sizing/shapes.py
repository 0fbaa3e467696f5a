"""The sizes of a model that decide its memory, counted on the meta device."""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

from raycap.captions.settings import Lora, QFormer, Recipe, Viewing
from raycap.models.configs import count, hollow, hollow_timm, transformers_config, untied
from raycap.pretrained import Source


@dataclass(frozen=True)
class Stack:
    """A transformer's layers."""

    layers: int
    width: int
    inner: int
    heads: int
    cached: int
    """The width of a layer's keys."""
    vocabulary: int = 0
    has_encoder: bool = False
    shares_prompts: bool = False
    """Whether its beams decode from one copy of the prompt."""

    @classmethod
    def of(cls, config: Any) -> Self:
        """Raises AttributeError for a model that is no transformer."""
        from raycap.decoding.decoder_only.attention import LANGUAGE_MODELS

        def first(*names: str, otherwise: int) -> int:
            return next((value for name in names if (value := getattr(config, name, None))), otherwise)

        width, heads = config.hidden_size, config.num_attention_heads
        return cls(
            config.num_hidden_layers,
            width,
            first("d_ff", "intermediate_size", "decoder_ffn_dim", "ffn_dim", otherwise=4 * width),
            heads,
            first("num_key_value_heads", otherwise=heads)
            * first("d_kv", "head_dim", otherwise=width // heads),
            first("vocab_size", otherwise=0),
            bool(getattr(config, "is_encoder_decoder", False)),
            config.model_type in LANGUAGE_MODELS,
        )

    def layer(self, tokens: int, seen: int = 0) -> int:
        """The values that one layer makes for one sequence, which may attend to `seen` tokens of another."""
        own = tokens * (10 * self.width + 4 * self.inner + 2 * self.heads * tokens)
        return own + (
            tokens * (5 * self.width + 2 * self.heads * seen) + 2 * seen * self.width if seen else 0
        )

    def passing(self, tokens: int) -> float:
        """The values that an encoder holds at once for one image. Fused attention stores no scores."""
        return tokens * (10 * self.width + 4 * self.inner) / 2

    def kept(self, tokens: int, seen: int = 0, recomputes: bool = False) -> int:
        """The values that one sequence keeps for the backward pass."""
        if recomputes:
            return self.layers * tokens * self.width + self.layer(tokens, seen)
        return self.layers * self.layer(tokens, seen)


@dataclass(frozen=True)
class Weights:
    total: int
    trained: int = 0
    quantisable: int = 0
    """Those that `nf4` holds in 4 bits."""


@dataclass(frozen=True)
class Writer:
    """A model that writes text."""

    weights: Weights
    stack: Stack


@dataclass(frozen=True)
class Captioning:
    captioner: Writer
    across: Stack | None
    """The layers that look at the vision tokens through cross-attention."""
    queries: int
    """The tokens that an image adds to the prompt."""
    tower: Stack
    tower_weights: int
    positions: int
    """The tower's, in one image or tile."""
    stored: int
    """The values in an image's vision tokens."""
    tiles: int = 1


@dataclass(frozen=True)
class Assembly:
    """The parts of an InstructBLIP that is yet to be built. A tiny one names its language model's type."""

    vision: Source | None
    language: Source | str
    qformer: QFormer
    size: int


@dataclass(frozen=True)
class Backbone:
    weights: int
    features: int
    kept: int
    """The values that one image keeps for the backward pass."""
    largest: int
    """The values in one image's largest tensor."""
    has_batch_norm: bool = False


def _quantisable(language: Any) -> int:
    from torch.nn import Linear

    head = language.get_output_embeddings()
    layers = (each for name, each in language.named_modules() if ".lora_" not in name and each is not head)
    return sum(each.weight.numel() for each in layers if isinstance(each, Linear))


def blip(base: Source | Assembly, recipe: Recipe | None = None, lora: Lora | None = None) -> Captioning:
    """Without a recipe nothing is trained."""
    config = transformers_config(base) if isinstance(base, Source) else _assembled(base)
    return _blip(config.to_json_string(), recipe, (lora or Lora()).rank)


@lru_cache(16)
def _blip(settings: str, recipe: Recipe | None, rank: int) -> Captioning:
    import torch
    from transformers import InstructBlipConfig, InstructBlipForConditionalGeneration

    from raycap.captions.captioner import Captioner
    from raycap.captions.instructblip.recipes import apply_recipe

    config = InstructBlipConfig(**json.loads(settings))
    no_tokenizers: Any = None
    with torch.device("meta"):
        whole = InstructBlipForConditionalGeneration(config)
        untied(whole.language_model)
        model = Captioner(whole, no_tokenizers).requires_grad_(False)
        if recipe:
            apply_recipe(model, recipe, Lora(rank=rank))
    weights = Weights(count(model), count(model, trained_only=True), _quantisable(model.language_model))
    vision = config.vision_config
    positions = (vision.image_size // vision.patch_size) ** 2 + 1
    return Captioning(
        Writer(weights, Stack.of(config.text_config)),
        Stack.of(config.qformer_config),
        config.num_query_tokens,
        Stack.of(vision),
        count(whole.vision_model),
        positions,
        positions * vision.hidden_size,
    )


def vlm(
    source: Source, viewing: Viewing, side: int, recipe: Recipe | None = None, lora: Lora | None = None
) -> Captioning:
    """For images of this `side`. Without a recipe nothing is trained."""
    view = Viewing(**{name: getattr(viewing, name) for name in Viewing.model_fields})
    return _vlm(source, transformers_config(source).to_json_string(), view, side, recipe, lora or Lora())


@lru_cache(16)
def _vlm(
    source: Source, settings: str, viewing: Viewing, side: int, recipe: Recipe | None, lora: Lora
) -> Captioning:
    """`settings` is the source's config, by which one that was changed is told apart."""
    import torch

    from raycap.captions.vlm.families import without_text

    whole = hollow(source, generates=True)
    config, total = whole.config, count(whole)
    model = without_text(whole, viewing).requires_grad_(False)
    tower_weights, language, vision = total - count(model), Stack.of(config.text_config), config.vision_config
    if recipe:
        with torch.device("meta"):
            model.apply_recipe(recipe, lora)
    writer = Writer(
        Weights(count(model), count(model, trained_only=True), _quantisable(model.language_model)), language
    )
    if merged := getattr(vision, "spatial_merge_size", 0):
        width, tokens = (
            getattr(vision, "embed_dim", vision.hidden_size),
            round(side / vision.patch_size / merged) ** 2,
        )
        levels = 1 + len(getattr(vision, "deepstack_visual_indexes", ()))
        tower = Stack(vision.depth, width, 4 * width, vision.num_heads, width)
        return Captioning(
            writer, None, tokens, tower, tower_weights, tokens * merged**2, tokens * levels * language.width
        )
    patches, tower = ((viewing.tile or vision.image_size) // vision.patch_size) ** 2, Stack.of(vision)
    if config.model_type == "blip":
        return Captioning(writer, language, 0, tower, tower_weights, patches + 1, (patches + 1) * tower.width)
    if config.model_type == "idefics2":
        tokens, tiles = config.perceiver_config.resampler_n_latents, 5
    else:
        tokens, tiles = (
            getattr(config, "mm_tokens_per_image", patches // getattr(config, "scale_factor", 1) ** 2),
            17,
        )
    tiles = tiles if viewing.split_images else 1
    return Captioning(
        writer, None, tiles * tokens, tower, tower_weights, patches, tiles * tokens * language.width, tiles
    )


def _assembled(parts: Assembly) -> Any:
    from transformers import InstructBlipConfig

    from raycap.captions.instructblip.tiny import VOCABULARY, language_config

    width = parts.qformer.heads * parts.qformer.head_width
    if parts.vision and isinstance(parts.language, Source):
        language, vision = transformers_config(parts.language), transformers_config(parts.vision)
        tower, patch = Stack.of(vision), vision.patch_size
    else:
        language, patch = language_config(str(parts.language), VOCABULARY, width), parts.size // 8
        tower = Stack(1, width, 2 * width, parts.qformer.heads, width)

    def sizes(stack: Stack) -> dict[str, int]:
        return {
            "num_hidden_layers": stack.layers,
            "hidden_size": stack.width,
            "intermediate_size": stack.inner,
            "num_attention_heads": stack.heads,
        }

    qformer = Stack(parts.qformer.layers, width, 4 * width, parts.qformer.heads, width)
    return InstructBlipConfig(
        vision_config=sizes(tower) | {"image_size": parts.size, "patch_size": patch},
        qformer_config=sizes(qformer) | {"vocab_size": language.vocab_size, "cross_attention_frequency": 1},
        text_config=language,
        num_query_tokens=parts.qformer.queries,
    )


def writer(source: Source) -> Writer | None:
    if (model := hollow(source, generates=True)) is None:
        return None
    config = model.config if model.config.is_encoder_decoder else model.config.get_text_config()
    return Writer(Weights(count(model), count(model), _quantisable(model)), Stack.of(config))


def backbone(source: Source | str, side: int | None) -> Backbone:
    """A timm model, run on one image. Without a `side`, that is of the size that it was trained at."""
    import torch

    model = hollow(source) if isinstance(source, Source) else hollow_timm(source)
    if side is None or model.pretrained_cfg.get("fixed_input_size"):
        side = model.pretrained_cfg["input_size"][-1]
    weights, saved = {id(each) for each in model.parameters()}, {}

    def note(tensor: torch.Tensor) -> None:
        whole = tensor if tensor._base is None else tensor._base
        if id(whole) not in weights:
            saved[id(whole)] = whole

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        model.eval().forward_features(torch.empty(1, 3, side, side, device="meta"))
    sizes = [each.numel() for each in saved.values()]
    has_batch_norm = any(hasattr(each, "running_var") for each in model.modules())
    return Backbone(count(model), model.num_features, sum(sizes), max(sizes), has_batch_norm)
