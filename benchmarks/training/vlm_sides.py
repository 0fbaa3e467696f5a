"""What `vlm-finetune` and `grpo` share: one model with one LoRA, as raycap holds it and as its peers do."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from torch import Tensor

from benchmarks.common.inputs import SOURCE, captions
from benchmarks.common.vlms import medgemma
from benchmarks.common.xl import FULL, Parts, Scale
from benchmarks.training.course import Course, course
from raycap.captions.settings import DEFAULT_PROMPT, Lora, Viewing
from raycap.captions.vlm.families import load_captioner
from raycap.captions.vlm.loading import load_whole
from raycap.captions.vlm.tower import Tower
from raycap.models.devices import Device
from raycap.pretrained import Source, resolve
from raycap.training.batches import cut, epoch_order
from raycap.training.settings import Training

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
LORA = Lora(dropout=0)


class Theirs:
    """transformers' model under PEFT. Its processor does not cut images into tiles, as raycap's does not."""

    def __init__(self, source: Source, data: Course) -> None:
        self.whole, self.processor = load_whole(source, Viewing(), data.device.dtype)
        self.where = data.device.where
        if self.where.type == "cuda":
            self.whole.to(self.where)
            if find_spec("liger_kernel"):
                import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(self.whole)
        self.data, self.images = data, [Image.fromarray(each) for each in data.pixels]
        lora = LoraConfig(
            r=LORA.rank, lora_alpha=LORA.alpha, target_modules=r".*(text|language)_model.*_proj"
        )
        self.model = get_peft_model(self.whole, lora)
        asked = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": DEFAULT_PROMPT}]}]
        text = self.processor.apply_chat_template(asked, add_generation_prompt=True)
        self.prompt = (start := self.processor.tokenizer.bos_token) + text.removeprefix(start)

    def inputs(self, row: int) -> Any:
        return self.processor(
            text=[self.prompt], images=[[self.images[row]]], add_special_tokens=False, return_tensors="pt"
        ).to(self.where, self.whole.dtype)

    @torch.no_grad()
    def cached(self) -> Tensor:
        """Each image's embedded prompt, with its vision tokens in their places."""
        rows, base = [], self.whole.model
        for inputs in map(self.inputs, range(len(self.images))):
            rows.append(base.get_input_embeddings()(inputs["input_ids"][0]))
            tokens = base.get_image_features(inputs["pixel_values"], return_dict=True).pooler_output
            rows[-1][inputs["input_ids"][0] == base.config.image_token_id] = torch.cat(list(tokens))
        return torch.stack(rows)

    def plain_loop(
        self, loss: Callable[[Sequence[int]], Tensor], validate: Callable[[int], Any], settings: Training
    ) -> list[float]:
        trained = {name: each for name, each in self.model.named_parameters() if each.requires_grad}
        adam = torch.optim.AdamW(trained.values(), settings.learning_rate, weight_decay=0, fused=True)
        losses = []
        for epoch in range(settings.epochs):
            for rows in cut(epoch_order(self.data.trained, settings.seed, epoch), settings.batch_size):
                (value := loss(rows)).backward()
                torch.nn.utils.clip_grad_norm_(trained.values(), settings.clip)
                adam.step()
                adam.zero_grad()
                losses.append(value.item())
            with torch.no_grad():
                validate(self.data.trained)
            torch.save((trained, adam.state_dict()), self.data.folder / "checkpoint.pt")
        return losses

    def trl_options(self, settings: Training) -> dict[str, Any]:
        """TRL's own defaults would recompute activations, and emulate bf16 on a CPU. Both are slower."""
        return {
            "output_dir": str(self.data.folder / "trl"),
            "num_train_epochs": settings.epochs,
            "learning_rate": settings.learning_rate,
            "lr_scheduler_type": "constant",
            "max_grad_norm": settings.clip,
            "optim": "adamw_torch_fused",
            "gradient_checkpointing": False,
            "bf16": self.whole.dtype == torch.bfloat16,
            "use_cpu": self.where.type == "cpu",
            "save_strategy": "epoch",
            "logging_steps": 1,
            "report_to": "none",
            "disable_tqdm": True,
        }


@contextmanager
def undistributed() -> Iterator[None]:
    """TRL would take DeepSpeed's variables as a call to wrap its model for several processes."""
    with mock.patch.dict(os.environ, LOCAL_RANK="-1"):
        yield


@dataclass
class Sides:
    """Each call loads the model anew. The last image validates."""

    source: Source
    data: Course
    name: str

    def ours(self) -> Parts:
        gc.collect()
        captioner = load_captioner(self.source, Viewing(), self.data.pixels.shape[1], self.data.device.dtype)
        captioner.apply_recipe("lora", LORA)
        tower: Any = self.data.device.serve(Tower.load(self.source, Viewing()))
        return Parts(None, tower, captioner)  # type: ignore[arg-type]

    def theirs(self) -> Theirs:
        gc.collect()
        return Theirs(self.source, self.data)

    def described(self) -> dict[str, Any]:
        about = {
            "images": self.data.trained,
            "inputs": SOURCE,
            "model": self.name,
            "precision": self.data.device.precision,
        }
        return about | {
            "peers_have_liger": self.data.device.where.type == "cuda" and bool(find_spec("liger_kernel"))
        }


@contextmanager
def sides_of(device: Device | None, images: int, scale: Scale = FULL) -> Iterator[Sides]:
    """SmolVLM on a CPU. With a `device`, it is MedGemma's shape."""
    if device is None:
        with course(FULL, Device.choose(gpu=False), images, 1, 512) as data:
            yield Sides(resolve(MODEL), data, MODEL)
        return
    vlm = medgemma(scale, captions(1024))
    with course(scale, device, images, 1, vlm.side) as data:
        yield Sides(resolve(vlm.saved(device, data.folder / "model")), data, vlm.name)
