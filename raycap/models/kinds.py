"""The kinds of model that a setting can take. A dry run tells them from their configs."""

from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

from raycap.errors import InputError
from raycap.models.configs import config_file, generator_class, transformers_config
from raycap.models.loading import BESIDE_FEATURES, BESIDE_VISION, POOLER, require_whole_checkpoint, timm_model
from raycap.pretrained import Incomplete, Source, checkpoints_of


def _auto(name: str) -> Callable[[Any], Any]:
    return lambda config: getattr(import_module("transformers"), name)


class ModelKind(NamedTuple):
    name: str
    accepts: Callable[[Any], object]
    """Asked of a transformers config."""
    libraries: tuple[str, ...] = ()
    """Any model of these will do."""
    loader: Callable[[Any], Any] = _auto("AutoModel")
    """Gives the transformers class that loads a model with this config."""
    spare: str = ""
    """The pattern of the weights that go unused, and so may be missing."""

    def fault(self, setting: str, source: Source) -> str | None:
        try:
            found = self._unlike(source)
        except InputError as error:
            return str(error)
        return found and f"`{setting}` needs {self.name}, and {source.name} {found}."

    def gaps(self, source: Source) -> str | None:
        """Which weights the checkpoint lacks. Any other fault is left for its loader to tell."""
        with suppress(Exception):
            try:
                self._require_whole(source)
            except Incomplete as error:
                return str(error)
        return None

    def _require_whole(self, source: Source) -> None:
        library, _ = config_file(source) or (None, None)
        if library == "transformers" and self.accepts(config := transformers_config(source)):
            require_whole_checkpoint(self.loader(config), source, config, self.spare)
        # timm's own models are sound, and importing it would delay every tagging job.
        elif library == "timm" and not source.is_timms_own and checkpoints_of(source):
            timm_model(source)

    def _unlike(self, source: Source) -> str | None:
        if (file := config_file(source)) is None:
            return "has no config.json"
        library, config = file
        if library != "transformers":
            return None if library in self.libraries else f"is for {library}"
        return (
            None
            if self.accepts(transformers_config(source))
            else f"is transformers' {config.get('model_type')}"
        )


def _sees(config: Any) -> bool:
    return hasattr(config, "vision_config") or not hasattr(config, "vocab_size")


def _is_plain_vit(config: Any) -> bool:
    return config.model_type in ("vit", "dinov2") and not getattr(config, "use_swiglu_ffn", False)


def _chats(config: Any) -> bool:
    return config.model_type not in ("blip", "blip-2", "instructblip") and bool(generator_class(config))


def _infers(config: Any) -> bool:
    return any("entail" in str(label).lower() for label in (config.id2label or {}).values())


ANY = ModelKind("a model for transformers", bool, loader=generator_class)
TEXT = ModelKind("a text encoder", lambda config: hasattr(config, "vocab_size"), spare=POOLER)
BACKBONE = ModelKind("a timm model or a transformers vision encoder", _sees, ("timm",), spare=BESIDE_FEATURES)
ENCODER = ModelKind("a vision encoder", _sees, ("timm", "open_clip"), spare=BESIDE_VISION)
VIT = ModelKind("a ViT, or a DINOv2 below giant size", _is_plain_vit, spare=BESIDE_VISION)
IMAGE_TEXT = ModelKind("an image-text model", lambda config: hasattr(config, "vision_config"), ("open_clip",))
LANGUAGE = ModelKind(
    "a language model", lambda config: not _sees(config) and generator_class(config), loader=generator_class
)
CHAT = ModelKind("a model that chats", _chats, loader=generator_class)
ENCODER_DECODER = ModelKind(
    "an encoder-decoder", lambda config: config.is_encoder_decoder, loader=_auto("AutoModelForSeq2SeqLM")
)
ENTAILMENT = ModelKind(
    "a model with the label 'entailment'", _infers, loader=_auto("AutoModelForSequenceClassification")
)
INSTRUCTBLIP = ModelKind(
    "InstructBLIP (another vision-language model takes `use: vlm`)",
    lambda config: config.model_type == "instructblip",
    loader=generator_class,
)
