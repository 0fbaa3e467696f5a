"""Writes a job's captioner as a folder that transformers loads without raycap."""

from pathlib import Path

from raycap.errors import InputError
from raycap.steps.captions.instructblip import source_of
from raycap.steps.captions.train_captioner import TrainCaptioner
from raycap.steps.captions.vision_tokens import is_vlm
from raycap.steps.core.contract import Node


def is_adapter(node: Node) -> bool:
    """Whether LoRA's adapters are all that was ever trained. InstructBLIP's Q-Former always is too."""
    if not isinstance(step := node.step, TrainCaptioner) or step.recipe != "lora":
        return False
    return is_adapter(node.input("model")) if step.model else is_vlm(node.input("features"))


def save_captioner(node: Node, folder: Path, adapter: bool = False) -> None:
    """`node` is a fitted step that trains a captioner. With `adapter`, the folder is a PEFT adapter."""
    from raycap.captions.adapters import fit_frozen_layers
    from raycap.models.devices import Device

    if not isinstance(step := node.step, TrainCaptioner):
        raise InputError(f"'{node.name}' trains no captioner.")
    if adapter and not is_adapter(node):
        raise InputError(f"'{node.name}' trained more than LoRA's adapters, so it can only be saved merged.")
    # Unless the device is in fp32, the weights keep the checkpoint's format, and stay mapped from its files.
    model = step.finished(node, node.input("features"), Device.choose(False, "bf16"))
    fit_frozen_layers(model, Device.choose(False, "fp32"), step.quantize == "nf4" and not adapter)
    with source_of(node.input("features").input("model")) as source:
        model.save(source, folder, adapter)
