"""The kinds of model that a setting can take. A dry run tells them from their configs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from raycap.errors import InputError
from raycap.models.configs import config_file, generator_class, transformers_config
from raycap.pretrained import Source


class ModelKind(NamedTuple):
    name: str
    accepts: Callable[[Any], object]
    """Asked of a transformers config."""
    libraries: tuple[str, ...] = ()
    """Any model of these will do."""

    def fault(self, setting: str, source: Source) -> str | None:
        try:
            found = self._unlike(source)
        except InputError as error:
            return str(error)
        return found and f"`{setting}` needs {self.name}, and {source.name} {found}."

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


ANY = ModelKind("a model for transformers", bool)
TEXT = ModelKind("a text encoder", lambda config: hasattr(config, "vocab_size"))
BACKBONE = ModelKind("a timm model or a transformers vision encoder", _sees, ("timm",))
ENCODER = ModelKind("a vision encoder", _sees, ("timm", "open_clip"))
VIT = ModelKind("a ViT, or a DINOv2 below giant size", _is_plain_vit)
IMAGE_TEXT = ModelKind("an image-text model", lambda config: hasattr(config, "vision_config"), ("open_clip",))
LANGUAGE = ModelKind("a language model", lambda config: not _sees(config) and generator_class(config))
CHAT = ModelKind("a model that chats", _chats)
ENCODER_DECODER = ModelKind("an encoder-decoder", lambda config: config.is_encoder_decoder)
ENTAILMENT = ModelKind("a model with the label 'entailment'", _infers)
INSTRUCTBLIP = ModelKind(
    "InstructBLIP (another vision-language model takes `use: vlm`)",
    lambda config: config.model_type == "instructblip",
)
