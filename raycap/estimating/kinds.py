"""Whether each of a step's models is of a kind that the step can load."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from raycap.errors import InputError
from raycap.models.configs import config_file, generator_class, transformers_config
from raycap.pretrained import Source
from raycap.steps.captions.dmmcs_statistics import DmmcsStatistics
from raycap.steps.captions.instructblip import AssembleInstructBlip, InstructBlip
from raycap.steps.captions.vlm import Vlm
from raycap.steps.concepts.concept_vectors import ConceptVectors
from raycap.steps.concepts.sequence_tagger import TrainSequenceTagger
from raycap.steps.concepts.train_tagger import TrainTagger
from raycap.steps.core.contract import Step
from raycap.steps.images.embed import Embed
from raycap.steps.refiners.chat_backend import Chatting
from raycap.steps.refiners.rerank import Rerank
from raycap.steps.refiners.train_rewriter import TrainRewriter
from raycap.steps.scoring.metric_settings import MODEL_PREFIX, Measured


class _Kind(NamedTuple):
    name: str
    libraries: tuple[str, ...] = ()
    """Any model of these will do."""
    accepts: Callable[[Any], object] | None = None
    """Asked of a transformers config."""


def _sees(config: Any) -> bool:
    return hasattr(config, "vision_config") or not hasattr(config, "vocab_size")


def _chats(config: Any) -> bool:
    return config.model_type not in ("blip", "blip-2", "instructblip") and bool(generator_class(config))


def _infers(config: Any) -> bool:
    return any("entail" in str(label).lower() for label in (config.id2label or {}).values())


_TEXT = _Kind("a text encoder", accepts=lambda config: hasattr(config, "vocab_size"))
_BACKBONE = _Kind("a timm model or a transformers vision encoder", ("timm",), _sees)
_KINDS: dict[tuple[type[Step], str], _Kind] = {
    (TrainTagger, "backbone"): _BACKBONE,
    (TrainSequenceTagger, "backbone"): _BACKBONE,
    (InstructBlip, "model"): _Kind(
        "InstructBLIP (another vision-language model takes `use: vlm`)",
        accepts=lambda config: config.model_type == "instructblip",
    ),
    (AssembleInstructBlip, "vision"): _Kind(
        "a ViT, or a DINOv2 below giant size",
        accepts=lambda config: (
            config.model_type in ("vit", "dinov2") and not getattr(config, "use_swiglu_ffn", False)
        ),
    ),
    (AssembleInstructBlip, "language"): _Kind(
        "a language model", accepts=lambda config: not _sees(config) and generator_class(config)
    ),
    (Vlm, "model"): _Kind("a model for transformers", accepts=bool),
    (Embed, "model"): _Kind("a vision encoder", ("timm", "open_clip"), _sees),
    (Rerank, "model"): _Kind(
        "an image-text model", ("open_clip",), lambda config: hasattr(config, "vision_config")
    ),
    (Chatting, "model"): _Kind("a model that chats", accepts=_chats),
    (TrainRewriter, "model"): _Kind("an encoder-decoder", accepts=lambda config: config.is_encoder_decoder),
    (ConceptVectors, "model"): _TEXT,
    (DmmcsStatistics, "model"): _TEXT,
    (Measured, f"{MODEL_PREFIX}bertscore"): _TEXT,
    (Measured, f"{MODEL_PREFIX}bertscore_open"): _TEXT,
    (Measured, f"{MODEL_PREFIX}nli_consistency"): _Kind(
        "a model with the label 'entailment'", accepts=_infers
    ),
}


def wrong_kinds(step: Step, models: Mapping[str, Source]) -> list[str]:
    """`models` are by their settings' names. Other kinds are checked only as they load."""
    faults = []
    for (owner, setting), kind in _KINDS.items():
        if isinstance(step, owner) and setting in models and not _has_own_loader(step, models[setting]):
            try:
                if found := _unlike(kind, models[setting]):
                    faults.append(f"`{setting}` needs {kind.name}, and {models[setting].name} {found}.")
            except InputError as error:
                faults.append(str(error))
    return (faults or _untrainable(step, models)) + _unknown_architecture(step)


def _untrainable(step: Step, models: Mapping[str, Source]) -> list[str]:
    if not isinstance(step, Vlm) or "model" not in models:
        return []
    from raycap.captions.vlm.loading import unsupported

    reason = unsupported(transformers_config(models["model"]), step)
    return [f"{models['model'].name} {reason}."] if reason else []


def _has_own_loader(step: Step, source: Source) -> bool:
    if not isinstance(step, Rerank):
        return False
    return step.model_kind != "auto" or "medimageinsight" in source.name.lower() or not config_file(source)


def _unlike(kind: _Kind, source: Source) -> str | None:
    if (file := config_file(source)) is None:
        return "has no config.json"
    library, config = file
    if library in kind.libraries:
        return None
    if library != "transformers":
        return f"is for {library}"
    if kind.accepts and kind.accepts(transformers_config(source)):
        return None
    return f"is transformers' {config.get('model_type')}"


def _unknown_architecture(step: Step) -> list[str]:
    if not isinstance(step, TrainTagger) or step.pretrained or step.backbone in step.own_code():
        return []
    import timm

    return [] if timm.is_model(step.backbone) else [f"timm has no architecture named '{step.backbone}'."]
