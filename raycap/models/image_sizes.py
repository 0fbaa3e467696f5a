"""The side, in pixels, of the images that a published model takes. None where its files name none."""

from typing import Any

from raycap.models.configs import config_file, transformers_config
from raycap.models.loading import image_processor_of
from raycap.pretrained import Source


def input_size(processor: Any) -> int:
    size = processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size
    return int(size.get("height") or size.get("shortest_edge"))


def encoder_side(source: Source) -> int | None:
    library, config = config_file(source) or (None, {})
    if library == "transformers":
        return input_size(image_processor_of(source))
    if library == "timm":
        return _side(config.get("pretrained_cfg", config).get("input_size"))
    return _side(config.get("model_cfg", {}).get("vision_cfg", {}).get("image_size"))


def vlm_side(source: Source) -> int | None:
    return _side(getattr(getattr(transformers_config(source), "vision_config", None), "image_size", None))


def _side(size: Any) -> int | None:
    return max(size) if isinstance(size, list | tuple) else size
