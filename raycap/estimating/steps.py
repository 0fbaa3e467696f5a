"""The estimate for each kind of step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, singledispatch
from typing import Any, cast

import numpy as np

from raycap.captions.settings import QFormer
from raycap.corpus.corpus import Corpus
from raycap.decoding.settings import Decoding
from raycap.engine.resources import Placement
from raycap.estimating import memory, shapes
from raycap.estimating.memory import Estimate, Memory
from raycap.estimating.shapes import Assembly, Stack, Weights
from raycap.models.configs import config_file, count, hollow, parameters_of, transformers_config
from raycap.pretrained import Source
from raycap.steps.captions.caption import Caption
from raycap.steps.captions.instructblip import AssembleInstructBlip, TinyInstructBlip
from raycap.steps.captions.train_captioner import TrainCaptioner, taught
from raycap.steps.captions.train_grpo import TrainGrpo
from raycap.steps.captions.train_mixer import TrainMixer
from raycap.steps.captions.vision_tokens import VisionTokens, is_vlm
from raycap.steps.captions.vlm import Vlm
from raycap.steps.concepts.tag import Tag
from raycap.steps.concepts.train_tagger import CnnTraining, TrainTagger
from raycap.steps.core.contract import Node, Step
from raycap.steps.images.decode import Decode, decoder_of
from raycap.steps.images.embed import Embed
from raycap.steps.refiners.chat_replies import Replying
from raycap.steps.refiners.rerank import Rerank
from raycap.steps.refiners.rewrite import Rewrite
from raycap.steps.refiners.train_rewriter import TrainRewriter
from raycap.steps.scoring.metric_settings import MODEL_PREFIX, Measured

_TOKENS_IN_A_WORD = 1.6
_CHAT_PROMPT = 512
"""Tokens, for a prompt with its images. It depends on the model's processor, which is not loaded."""


class Unknown(Exception):
    """A model is missing, or is the user's own."""


@dataclass(frozen=True)
class Facts:
    """What the estimates need of a job."""

    corpus: Corpus
    shard_size: int
    models: Mapping[str, Mapping[str, Source]]
    """By the names of the step and of the setting."""
    images: Mapping[str, int]
    """How many each step has yet to be applied to."""

    def model(self, node: Node, setting: str = "model") -> Source:
        if setting not in self.models.get(node.name, ()):
            raise Unknown
        return self.models[node.name][setting]

    def views(self, node: Node) -> int:
        """The most images in one of its rows."""
        return max(
            decoder_of(node).slots(split.views is not None) or 1 for split in self.corpus.splits.values()
        )

    @cached_property
    def caption_tokens(self) -> int:
        """Of a long caption, since the pass with the longest ones sets the peak."""
        train = self.corpus.splits.get("train")
        words = [len(text.split()) for text in ((train and train.captions) or {}).values()]
        return round(_TOKENS_IN_A_WORD * np.quantile(words or [0], 0.95)) + 1

    @cached_property
    def concepts(self) -> int:
        train = self.corpus.splits.get("train")
        return len({concept for row in ((train and train.concepts) or {}).values() for concept in row})


def estimate(node: Node, placement: Placement, facts: Facts) -> Estimate | None:
    """None for a step that loads no large model and stores little, or whose model is not known."""
    try:
        return _estimate(node.step, node, placement, facts)
    except Unknown:
        return None


@singledispatch
def _estimate(step: Step, node: Node, placement: Placement, facts: Facts) -> Estimate | None:
    return None


@_estimate.register
def _decode(step: Decode, node: Node, placement: Placement, facts: Facts) -> Estimate:
    image = 3 * step.size**2 * facts.views(node)
    # A shard is held as an array, as its file's bytes, and as those with their checksum.
    return Estimate(
        Memory(guessed=0.2 * memory.GB + 3 * facts.shard_size * image), disk=facts.images[node.name] * image
    )


def _base(node: Node, facts: Facts) -> Source | Assembly:
    if isinstance(step := node.step, AssembleInstructBlip):
        return Assembly(facts.model(node, "vision"), facts.model(node, "language"), step.qformer, step.size)
    if isinstance(step, TinyInstructBlip):
        return Assembly(None, step.language, QFormer(head_width=step.width // QFormer().heads), step.size)
    return facts.model(node)


def _captioning(tokens: Node, facts: Facts, *recipe: Any) -> shapes.Captioning:
    if isinstance((base := tokens.input("model")).step, Vlm):
        return shapes.vlm(facts.model(base), base.step, decoder_of(tokens.input("images")).size, *recipe)
    return shapes.blip(_base(base, facts), *recipe)


@_estimate.register
def _built(
    step: AssembleInstructBlip | TinyInstructBlip, node: Node, placement: Placement, facts: Facts
) -> Estimate:
    model = shapes.blip(_base(node, facts))
    total = model.captioner.weights.total + model.tower_weights
    return memory.process(placement) + Estimate(
        Memory(4 * total, 4 * total), disk=4 * total, weights=Weights(total)
    )


@_estimate.register
def _vision_tokens(step: VisionTokens, node: Node, placement: Placement, facts: Facts) -> Estimate | None:
    if not step.store:
        return None
    model, size = (
        _captioning(node, facts),
        memory.value_bytes(step.precision, placement),
    )
    row = model.stored * np.dtype(step.dtype).itemsize * facts.views(node)
    working = (
        size
        * min(step.batch(placement, 4).first, facts.shard_size)
        * facts.views(node)
        * model.tiles
        * model.tower.layer(model.positions)
        / 2
    )
    shards = Estimate(Memory(guessed=3 * facts.shard_size * row), disk=facts.images[node.name] * row)
    return memory.inference(Weights(model.tower_weights), working, size, placement) + shards


def _captioner(node: Node, trainer: Step, facts: Facts) -> tuple[shapes.Captioning, Weights, int]:
    """The model, the weights that the step loads, and the tokens of its prompt."""
    tokens = node.input("features")
    recipe = (trainer.recipe, trainer.lora) if isinstance(trainer, TrainCaptioner) else ()
    model = _captioning(tokens, facts, *recipe)
    tower = 0 if cast(VisionTokens, tokens.step).store else model.tower_weights
    prompt, quoting = taught(node if trainer is node.step else node.input("model"))
    quoted = sum(getattr(each.step, "count", 0) for each in node.inputs.get("neighbours", ()))
    length = _TOKENS_IN_A_WORD * len(prompt.split()) + quoted * min(
        _TOKENS_IN_A_WORD * quoting.words, facts.caption_tokens
    )
    weights = model.captioner.weights
    return model, replace(weights, total=weights.total + tower), model.queries + round(length)


def _beams(decoding: Decoding) -> int:
    return decoding.candidates if decoding.sample else decoding.beams


@_estimate.register
def _train_captioner(step: TrainCaptioner, node: Node, placement: Placement, facts: Facts) -> Estimate:
    (model, weights, prompt), size = (
        _captioner(node, step, facts),
        memory.value_bytes(step.precision, placement),
    )
    stack, recomputes = model.captioner.stack, step.train.activation_checkpointing
    written, copies, more = min(step.max_tokens, facts.caption_tokens), 1, Estimate()
    rows = memory.rows_in_a_pass(step.train, placement)
    if isinstance(step, TrainMixer | TrainGrpo):
        written, copies = max(written, step.explore.max_tokens), isinstance(step, TrainMixer) + step.samples
        exploring = Memory(
            guessed=rows * memory.writing(stack, prompt, step.explore.max_tokens, copies, size)
        )
        reward = Memory() if step.reward_resources else _metric_models(node, placement, facts)
        starting = Memory(size * weights.trained * (isinstance(step, TrainGrpo) and step.kl > 0))
        more = memory.on_device(exploring + reward + starting, placement)
    row = memory.learning_to_write(
        stack, prompt, written, copies, size, recomputes, is_vlm(node.input("features"))
    )
    if model.across:
        # The Q-Former looks at the image in every second layer.
        row += size * sum(model.across.kept(prompt, seen, recomputes) for seen in (0, model.positions)) / 2
    nf4, decodes = step.quantize == "nf4", isinstance(step, TrainMixer | TrainGrpo)
    return memory.training(weights, rows * row, size, step.train, placement, nf4, decodes) + more


@_estimate.register
def _caption(step: Caption, node: Node, placement: Placement, facts: Facts) -> Estimate:
    trainer, size = node.input("model").step, memory.value_bytes(step.precision, placement)
    model, weights, prompt = _captioner(node, trainer, facts)
    row = memory.writing(model.captioner.stack, prompt, step.max_tokens, _beams(step), size)
    row += size * model.stored
    rows, nf4 = (
        min(step.batch(placement, 64).first, facts.shard_size),
        getattr(trainer, "quantize", None) == "nf4",
    )
    shards = Estimate(Memory(guessed=2 * 2 * facts.shard_size * model.stored))
    return memory.inference(replace(weights, trained=0), rows * row, size, placement, nf4) + shards


def _transformers_backbone(source: Source, side: int) -> shapes.Backbone:
    whole = hollow(source)
    model = getattr(whole, "vision_model", whole)
    if model is None or not isinstance(patch := getattr(model.config, "patch_size", None), int):
        raise Unknown
    stack, positions = _stack(model.config), (side // patch) ** 2
    return shapes.Backbone(
        count(model), stack.width, stack.kept(positions, 0, False), int(stack.layer(positions) / 2)
    )


def _tagger(node: Node, facts: Facts) -> tuple[shapes.Backbone, Weights]:
    first = next((each for each in reversed(node.lineage()) if isinstance(each.step, TrainTagger)), None)
    if first is None or (step := cast(TrainTagger, first.step)).backbone in step.own_code():
        raise Unknown
    source = facts.model(first, "backbone") if step.pretrained else step.backbone
    side = step.size or decoder_of(node.input("images")).size
    if isinstance(source, Source) and (config_file(source) or (None,))[0] == "transformers":
        model = _transformers_backbone(source, side)
    else:
        model = shapes.backbone(source, side)
    total = model.weights + model.features + (model.features + 1) * facts.concepts
    return model, Weights(total, total)


@_estimate.register
def _train_tagger(step: CnnTraining, node: Node, placement: Placement, facts: Facts) -> Estimate:
    model, weights = _tagger(node, facts)
    values = (model.kept / 3 if step.train.activation_checkpointing else model.kept) + 2 * model.largest
    values *= facts.views(node)
    working = (
        memory.rows_in_a_pass(step.train, placement) * values * memory.value_bytes(step.precision, placement)
    )
    # A tagger's weights stay in fp32, whatever its activations are in.
    return memory.training(weights, working, 4, step.train, placement)


@_estimate.register
def _tag(step: Tag, node: Node, placement: Placement, facts: Facts) -> Estimate:
    scores = Estimate(disk=4 * facts.concepts * facts.images[node.name])
    if not isinstance(node.input("model").step, CnnTraining):
        return memory.process(placement) + scores
    (model, weights), size = _tagger(node, facts), memory.value_bytes(step.precision, placement)
    working = (
        3 * size * model.largest * facts.views(node) * min(step.batch(placement, 8).first, facts.shard_size)
    )
    return memory.inference(Weights(weights.total), working, size, placement) + scores


@_estimate.register
def _encoder(step: Embed | Rerank, node: Node, placement: Placement, facts: Facts) -> Estimate:
    source, size = facts.model(node), memory.value_bytes(step.precision, placement)
    library, values, width = (config_file(source) or (None,))[0], 0.0, 0
    if library == "timm":
        model = shapes.backbone(source, None)
        values, width = 3 * model.largest, model.features
    elif library == "transformers" and getattr(step, "model_kind", "auto") == "auto":
        config = transformers_config(source)
        if isinstance(getattr(config := getattr(config, "vision_config", config), "patch_size", None), int):
            positions = (decoder_of(node.input("images")).size // config.patch_size) ** 2
            values, width = _stack(config).layer(positions) / 2, config.hidden_size
    if not (total := parameters_of(source)):
        raise Unknown
    stored = Estimate(disk=4 * width * facts.images[node.name] * isinstance(step, Embed))
    rows = min(step.batch(placement, 8).first, facts.shard_size)
    return memory.inference(Weights(total), size * values * rows, size, placement) + stored


def _stack(config: Any) -> Stack:
    try:
        return Stack.of(config)
    except AttributeError:
        raise Unknown from None


def _writer(source: Source) -> shapes.Writer:
    try:
        model = shapes.writer(source)
    except AttributeError:
        model = None
    if model is None:
        raise Unknown
    return model


def _draft_tokens(step: TrainRewriter, node: Node, facts: Facts) -> int:
    drafts = len(node.inputs["drafts"]) * getattr(step, "per_step", 1)
    return min(
        step.prompt_tokens,
        round(_TOKENS_IN_A_WORD * len(step.prompt.split())) + drafts * facts.caption_tokens,
    )


@_estimate.register
def _train_rewriter(step: TrainRewriter, node: Node, placement: Placement, facts: Facts) -> Estimate:
    model, size = _writer(facts.model(node)), memory.value_bytes(step.precision, placement)
    lengths = _draft_tokens(step, node, facts), min(step.max_tokens, facts.caption_tokens)
    row = memory.learning_to_write(model.stack, *lengths, 1, size, step.train.activation_checkpointing)
    working, decodes = row * memory.rows_in_a_pass(step.train, placement), step.stop_on == "rouge_l"
    return memory.training(model.weights, working, size, step.train, placement, decodes=decodes)


@_estimate.register
def _rewrite(step: Rewrite, node: Node, placement: Placement, facts: Facts) -> Estimate:
    trainer, size = node.input("model"), memory.value_bytes(step.precision, placement)
    model, prompt = (
        _writer(facts.model(trainer)),
        _draft_tokens(cast(TrainRewriter, trainer.step), trainer, facts),
    )
    row = memory.writing(model.stack, prompt, step.max_tokens, _beams(step), size)
    rows = min(step.batch(placement, 32).first, facts.shard_size)
    return memory.inference(replace(model.weights, trained=0), rows * row, size, placement)


@_estimate.register
def _chat(step: Replying, node: Node, placement: Placement, facts: Facts) -> Estimate:
    model, size = _writer(facts.model(node)), memory.value_bytes(step.precision, placement)
    row = memory.writing(model.stack, _CHAT_PROMPT, step.max_tokens, _beams(step), size)
    rows = min(step.batch(placement, 4).first, facts.shard_size)
    return memory.inference(
        replace(model.weights, trained=0), rows * row, size, placement, step.quantize == "nf4"
    )


def _metric_models(node: Node, placement: Placement, facts: Facts) -> Memory:
    """They run in fp32. Any that are missing are left out, so that the rest still counts."""
    sources = {
        source
        for setting, source in facts.models[node.name].items()
        if setting.startswith(MODEL_PREFIX) and not setting.endswith("_tokenizer")
    }
    held = 4 * sum(map(parameters_of, sources))
    return Memory(held, held / 4) if placement.gpus else Memory(0, held / 4, held)


@_estimate.register
def _scoring(step: Measured, node: Node, placement: Placement, facts: Facts) -> Estimate | None:
    models = _metric_models(node, placement, facts)
    return memory.process(placement) + memory.on_device(models, placement) if models.total else None


# These are both, and are first of all trainings.
_estimate.register(TrainMixer | TrainGrpo, _train_captioner)
