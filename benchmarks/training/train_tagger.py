"""Training EfficientNet-B0 on decoded images, against a plain PyTorch loop and that loop as one CUDA graph.

The peers keep all pixels on the device, and do not augment, validate or save. raycap's side does all three.
"""

from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.common.inputs import SOURCE
from benchmarks.common.taggers import BACKBONE, CONCEPTS, SIZE, tagger
from benchmarks.common.timing import TURNS, in_turns, timed
from benchmarks.common.xl import FULL
from benchmarks.training.course import course, share_of_card
from raycap.concepts.taggers.cnn import TaggerObjective
from raycap.decoding.cuda_graphs import cuda_graph
from raycap.models.devices import Device
from raycap.store.folder import Folder
from raycap.training.batches import epoch_order
from raycap.training.card import card_of
from raycap.training.loop import Loop
from raycap.training.objective import Examples
from raycap.training.settings import Training

_DISTINCT = 512


def _model(backbone: str) -> Any:
    torch.manual_seed(0)
    return tagger(backbone=backbone).requires_grad_(True).train()


def ours(model: Any, pixels: np.ndarray, images: int, settings: Training, device: Device) -> float:
    def examples(count: int) -> Examples:
        return Examples(
            [[row % CONCEPTS] for row in range(count)], lambda rows: pixels[np.array(rows) % len(pixels)]
        )

    with TemporaryDirectory() as folder:
        train, valid = examples(images), examples(settings.batch_size)
        loop = Loop(
            TaggerObjective(model, False),
            train,
            valid,
            settings,
            device,
            Folder(folder),
            card_of(device, 1.0),
        )
        first = loop.run().losses[0]
    loop.sharded.close()
    return first


def theirs(
    model: Any, pixels: np.ndarray, images: int, settings: Training, device: Device, as_graph: bool
) -> float:
    where, losses = device.where, []
    model.to(where, memory_format=torch.channels_last)
    adam = torch.optim.AdamW(
        model.parameters(), settings.learning_rate, weight_decay=0, fused=True, capturable=as_graph
    )
    held, labels, total = (
        torch.tensor(pixels, device=where),
        torch.eye(CONCEPTS, device=where),
        torch.zeros((), device=where),
    )
    order = torch.tensor(epoch_order(images, settings.seed, 0), device=where)
    rows: Tensor = order[: settings.batch_size].clone()

    def launch() -> None:
        adam.zero_grad()
        with torch.autocast(where.type, torch.bfloat16, device.dtype == torch.bfloat16, cache_enabled=False):
            logits = model(held[rows % len(held)])
        loss = functional.binary_cross_entropy_with_logits(
            logits.float(), labels[rows % CONCEPTS], reduction="sum"
        ) / len(rows)
        loss.backward()
        adam.step()
        total.copy_(loss.detach())

    step: Callable[[], object] = (cuda_graph(launch) if as_graph else None) or launch
    for batch in order.split(settings.batch_size):
        rows.copy_(batch)
        step()
        losses.append(total.clone())
    return float(losses[0])


def measure(
    device: Device | None = None, images: int | None = None, repeats: int = TURNS, backbone: str = BACKBONE
) -> dict[str, Any]:
    on, first = device or Device.choose(gpu=False), {}
    count = images or (65536 if device else 128)
    settings = Training(epochs=1, batch_size=min(64, count), keep="last")
    ways: dict[str, Any] = {"raycap": ours, "peer": partial(theirs, as_graph=False)}
    if on.where.type == "cuda":
        ways |= {"peer": partial(theirs, as_graph=True), "plain_loop": ways["peer"]}
    with course(FULL, on, min(count, _DISTINCT), 0, SIZE) as data:

        def rate(name: str, trained: int = count) -> float:
            seconds, first[name] = timed(ways[name], _model(backbone), data.pixels, trained, settings, on)
            return trained / seconds

        result = in_turns({name: partial(rate, name) for name in ways}, repeats, "images_per_second")
        result["first_loss"] = dict(first)
        result |= share_of_card(
            on, partial(rate, "raycap", 2048), 2048, result["images_per_second"]["raycap"]
        )
    return result | {"images": count, "inputs": SOURCE, "model": f"{backbone} with random weights"}
