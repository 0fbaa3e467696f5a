"""The sizes of models that the job names by a hub name or a folder, whichever library they are for."""

from typing import Any

from raycap.models.configs import config_file, count, hollow, parameters_of, transformers_config
from raycap.pretrained import Source
from raycap.sizing import shapes
from raycap.sizing.shapes import Stack
from raycap.sizing.sizes import Unknown


def encoder_of(source: Source, side: int) -> tuple[int, float, int]:
    """A vision encoder's weights, the values that it holds for one image, and its vector's width."""
    library, values, width = (config_file(source) or (None,))[0], 0.0, 0
    if library == "timm":
        model = shapes.backbone(source, None)
        values, width = 3 * model.largest, model.features
    elif library == "transformers":
        config = transformers_config(source)
        if isinstance(getattr(config := getattr(config, "vision_config", config), "patch_size", None), int):
            values, width = stack_of(config).passing((side // config.patch_size) ** 2), config.hidden_size
    if not (total := parameters_of(source)):
        raise Unknown
    return total, values, width


def backbone_of(source: Source | str, side: int) -> shapes.Backbone:
    if isinstance(source, Source) and (config_file(source) or (None,))[0] == "transformers":
        return _transformers_backbone(source, side)
    return shapes.backbone(source, side)


def _transformers_backbone(source: Source, side: int) -> shapes.Backbone:
    whole = hollow(source)
    model = getattr(whole, "vision_model", whole)
    if model is None or not isinstance(patch := getattr(model.config, "patch_size", None), int):
        raise Unknown
    stack, positions = stack_of(model.config), (side // patch) ** 2
    return shapes.Backbone(
        count(model), stack.width, stack.kept(positions, 0, False), int(stack.passing(positions))
    )


def stack_of(config: Any) -> Stack:
    try:
        return Stack.of(config)
    except AttributeError:
        raise Unknown from None


def writer_of(source: Source) -> shapes.Writer:
    try:
        model = shapes.writer(source)
    except AttributeError:
        model = None
    if model is None:
        raise Unknown
    return model
