"""Three epochs of AUEB's recipe, against a plain PyTorch loop. On a GPU, it is the main job's LoRA.

Each side runs the frozen tower once, and validates and saves after every epoch. Neither pays for start-up.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from benchmarks.common.inputs import SOURCE
from benchmarks.common.timing import TURNS, in_turns, timed
from benchmarks.common.xl import FULL, ON_CPUS, Scale
from benchmarks.training.course import PEER, Course, best_passes, course, share_of_card
from raycap.captions.objective import CaptionObjective
from raycap.captions.protocol import IGNORED
from raycap.captions.settings import DEFAULT_PROMPT, Lora
from raycap.models.devices import Device
from raycap.models.padding import pad
from raycap.training.settings import Training

RECIPE = Training(epochs=3, batch_size=16, learning_rate=5e-6, clip=1.0, patience=None)
ON_A_GPU = RECIPE.model_copy(update={"batch_size": 64, "learning_rate": 1e-4})


def ours(data: Course, settings: Training) -> tuple[float, list[float]]:
    parts = data.model()
    objective = CaptionObjective(parts.captioner, DEFAULT_PROMPT)
    return timed(data.by_raycap, parts, objective, data.targets(parts), settings)


def theirs(data: Course, settings: Training) -> tuple[float, list[float]]:
    parts, where = data.model(), data.device.where
    targets = data.targets(parts)

    def loss(embedded: Tensor, rows: Sequence[int]) -> Tensor:
        labels, real = pad([targets[row] for row in rows], IGNORED)
        output = parts.whole.language_model(inputs_embeds=embedded, labels=labels.to(where), use_cache=False)
        return output.loss * int(real.sum())

    return timed(data.by_peer, parts, loss, loss, settings)


def measure(
    device: Device | None = None, scale: Scale | None = None, images: int | None = None, repeats: int = TURNS
) -> dict[str, Any]:
    scale, images = scale or (FULL if device else ON_CPUS), images or (2048 if device else 32)
    losses, recipe = {}, ON_A_GPU if device else RECIPE
    with course(scale, device or Device.choose(gpu=False), images, max(1, images // 8)) as data:
        data.lora = Lora(dropout=0) if device else None

        def rate(side: Any, settings: Training) -> float:
            seconds, losses[side] = side(data, settings)
            return float(settings.epochs * images / seconds)

        sides = {"raycap": partial(rate, ours), "peer": partial(rate, theirs)}
        best = {name: best_passes(side, recipe, (1,) if device else (1, 2)) for name, side in sides.items()}
        result = in_turns(
            {name: partial(sides[name], best[name]) for name in sides}, repeats, "images_per_second"
        )
        own, whole = result["images_per_second"]["raycap"], recipe.epochs * images
        result |= share_of_card(data.device, partial(ours, data, best["raycap"]), whole, own)
    if abs(losses[ours][0] / losses[theirs][0] - 1) > (2e-2 if device else 1e-3):
        raise AssertionError(f"The first losses differ: {losses[ours][0]} and {losses[theirs][0]}.")
    return result | {
        "peer": PEER,
        "first_and_last_loss": {
            name: [round(losses[side][step], 4) for step in (0, -1)]
            for name, side in (("raycap", ours), ("peer", theirs))
        },
        "passes_in_a_step": {name: each.accumulation for name, each in best.items()},
        "images": images,
        "inputs": SOURCE,
        "model": str(scale),
    }
