"""What `finetune` and `scst` share: the data, raycap's side, and the outline of a plain PyTorch loop."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, distributed

from benchmarks.common.counting import Counting
from benchmarks.common.inputs import Inputs
from benchmarks.common.timing import timed
from benchmarks.common.xl import Parts, Scale, instructblip
from raycap.captions.settings import Lora
from raycap.decoding.cuda_graphs import GRAPHS
from raycap.models.devices import Device
from raycap.models.fusing import COMPILE
from raycap.pipeline.values import leaving, on_host
from raycap.store.folder import Folder
from raycap.store.shards import RowReader, Rows, Shard
from raycap.training.batches import cut, epoch_order
from raycap.training.card import card_of
from raycap.training.loop import Loop
from raycap.training.objective import Examples, Objective
from raycap.training.settings import Training

PEER = "a PyTorch loop over transformers' modules, with cached vision tokens"
TARGET_TOKENS = 40
"""Where the published code cuts captions."""
_SIDE = 8192


@dataclass
class Course:
    """Decoded images and their captions, of which the last `held_out` validate."""

    scale: Scale
    device: Device
    pixels: np.ndarray
    captions: list[str]
    held_out: int
    texts: list[str]
    """What the tokenizer is learnt from."""
    folder: Path
    lora: Lora | None = None
    """Without it, InstructBLIP trains by AUEB's recipe."""

    def model(self) -> Parts:
        gc.collect()
        if self.device.where.type == "cuda":
            return instructblip(self.scale, self.texts, self.device, self.lora)
        return deepcopy(self._first_model)

    @cached_property
    def _first_model(self) -> Parts:
        """A CPU takes seconds to draw the weights, and a GPU has no room for a spare copy."""
        return instructblip(self.scale, self.texts, self.device, self.lora)

    @property
    def trained(self) -> int:
        return len(self.captions) - self.held_out

    def targets(self, parts: Parts) -> list[list[int]]:
        return parts.captioner.text.targets(self.captions, TARGET_TOKENS)

    def tokens(self, parts: Parts, rows: Sequence[int]) -> Iterator[Tensor]:
        for batch in cut(rows, 32 if self.device.where.type == "cuda" else 4):
            yield parts.tower(self.device.put(self.pixels[batch]))

    def by_raycap(
        self, parts: Parts, objective: Objective, targets: Sequence[Any], settings: Training
    ) -> list[float]:
        """Stores the vision tokens, and trains from the store under DeepSpeed. Returns each step's loss."""
        with TemporaryDirectory(dir=self.folder) as scratch:
            store, ids = Folder(scratch), [str(row) for row in range(len(targets))]
            shards = [Shard(store, number, False) for number in range(len(cut(ids, 128)))]
            for shard, rows in zip(shards, cut(range(len(ids)), 128), strict=True):
                tokens = [leaving(each) for each in self.tokens(parts, rows)]
                shard.write(Rows([ids[row] for row in rows], np.concatenate(list(map(on_host, tokens)))))
            reader, first = RowReader(shards), self.trained
            train = Examples(targets[:first], lambda rows: reader.read([ids[row] for row in rows]))
            valid = Examples(targets[first:], lambda rows: reader.read([ids[first + row] for row in rows]))
            loop = Loop(objective, train, valid, settings, self.device, store, card_of(self.device, 1.0))
            losses = loop.run().losses
            loop.sharded.engine.destroy()  # Its hooks would keep the model in memory.
            return losses

    def by_peer(
        self,
        parts: Parts,
        loss: Callable[[Tensor, Sequence[int]], Tensor],
        validate: Callable[[Tensor, Sequence[int]], Any],
        settings: Training,
    ) -> list[float]:
        """The same order of examples, validation and checkpoints. The vision tokens stay on the device.

        `loss` takes the language model's input and the rows, and gives a sum over their tokens.
        """
        cached = torch.cat(list(self.tokens(parts, range(len(self.pixels)))))
        trained = {name: each for name, each in parts.whole.named_parameters() if each.requires_grad}
        adam = torch.optim.AdamW(trained.values(), settings.learning_rate, weight_decay=0, fused=True)
        lengths, losses = [len(each) for each in self.targets(parts)], []
        for epoch in range(settings.epochs):
            for step in cut(epoch_order(self.trained, settings.seed, epoch), settings.batch_size):
                total, tokens = torch.zeros((), device=self.device.where), sum(lengths[row] for row in step)
                for rows in cut(
                    sorted(step, key=lengths.__getitem__), settings.batch_size // (settings.accumulation or 1)
                ):
                    (share := loss(parts.embedded(cached[rows]), rows) / tokens).backward()
                    total += share.detach()
                torch.nn.utils.clip_grad_norm_(trained.values(), settings.clip)
                adam.step()
                adam.zero_grad()
                losses.append(total.item())
            with torch.no_grad():
                for rows in cut(range(self.trained, len(lengths)), settings.batch_size):
                    validate(parts.embedded(cached[rows]), rows)
            torch.save((trained, adam.state_dict()), self.folder / "checkpoint.pt")
        return losses


@contextmanager
def alone(device: Device) -> Iterator[None]:
    """Inside a process group of one, which DeepSpeed needs."""
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    with mock.patch.dict(os.environ, ranks, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"):
        if not distributed.is_initialized():
            backend = "nccl" if device.where.type == "cuda" else "gloo"
            distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
        yield


@contextmanager
def course(scale: Scale, device: Device, trained: int, held_out: int, side: int = 224) -> Iterator[Course]:
    with TemporaryDirectory() as folder, alone(device):
        inputs, count = Inputs(Path(folder)), trained + held_out
        captions = [each.caption for each in inputs.first(count)]
        texts = [each.caption for each in inputs.examples]
        yield Course(scale, device, inputs.pixels(count, side), captions, held_out, texts, Path(folder))


def share_of_card(device: Device, work: Callable[[], Any], images: int, rate: float) -> dict[str, float]:
    """At this `rate`, beside the card's rate on large matrices. `work` is raycap's side on the `images`."""
    if device.where.type != "cuda":
        return {}
    # A graph's replay and a fused layer would hide their operations from the count.
    with mock.patch.dict(os.environ, {COMPILE: "0", GRAPHS: "0"}), Counting() as counted:
        work()
    square = torch.randn(_SIDE, _SIDE, device=device.where, dtype=device.dtype)
    most = 20 * 2 * _SIDE**3 / min(timed(lambda: [square @ square for _ in range(20)])[0] for _ in range(3))
    each = counted.counts["flops"] / images
    return {
        "gflops_an_image": round(each / 1e9, 1),
        "card_tflops": round(most / 1e12),
        "share_of_card": round(rate * each / most, 3),
    }


def best_passes(rate: Callable[[Training], float], settings: Training, choices: Sequence[int]) -> Training:
    """The settings with the fastest number of passes in a step, after a warm-up."""
    short = [settings.model_copy(update={"epochs": 1, "accumulation": passes}) for passes in choices]
    rate(short[0])
    if len(short) == 1:
        return settings
    return settings.model_copy(update={"accumulation": max(short, key=rate).accumulation})
