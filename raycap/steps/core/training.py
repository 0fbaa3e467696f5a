"""Trains any objective on Ray Train, from stored rows and the corpus's labels."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, field_validator

from raycap.engine.resources import Placement, Work
from raycap.errors import InputError, RaycapError
from raycap.settings import SPEED_ONLY, Precision
from raycap.sizing.sizes import Sizes
from raycap.steps.core.contract import Context, Facts, Node, RayStep
from raycap.steps.core.inference import worker_device
from raycap.steps.core.learner import Learner
from raycap.steps.core.precisions import PrecisionNotes
from raycap.stopwatch import Lap, Stopwatch
from raycap.store.results import Result
from raycap.store.shards import RowReader, Shard
from raycap.training.history import History
from raycap.training.passes import Plan, StartAgain
from raycap.training.settings import HISTORY, WEIGHTS, Training

if TYPE_CHECKING:
    from raycap.models.devices import Device
    from raycap.training.loop import Loop
    from raycap.training.objective import Examples, Objective

_SCRATCH = "scratch"
_LAPS = "laps"
_CUT = f"{_SCRATCH}/cut.json"
_PLAN = f"{_SCRATCH}/plan.json"
_NEXT_PLAN = f"{_SCRATCH}/next-plan.json"

Encode = Callable[[list[Any]], Sequence[Any]]
Build = Callable[["Device"], tuple["Objective", Encode]]
"""Runs on each worker. Gives the objective, and the function that turns labels into its targets."""


class TrainingStep(RayStep, Learner):
    work: ClassVar[Work] = "training"

    precision: Precision = "auto"
    """The number format of training. `auto` is bf16 on a GPU that has it, and fp32 elsewhere. `native`
    also takes bf16 on a CPU that has it."""
    train: Training = Training()
    """The settings of training: epochs, batch size, learning rate and so on."""
    repeat: Annotated[int, SPEED_ONLY] = Field(1, ge=1, le=100)
    """How many copies to train, with successive seeds, as for an ensemble."""

    @field_validator("train", mode="before")
    @classmethod
    def _over_this_steps_defaults(cls, given: Any) -> Any:
        defaults = cls.model_fields["train"].default
        return defaults.model_dump(exclude_unset=True) | given if isinstance(given, dict) else given

    @field_validator("precision", mode="before")
    @classmethod
    def _no_fp16(cls, given: Any) -> Any:
        if given == "fp16":
            raise ValueError("fp16 overflows in T5 and gives NaN losses; use bf16 or fp32")
        return given

    def fit_splits(self) -> tuple[str, ...]:
        return ("train", "valid")

    def training(self) -> Training:
        """The settings that the loop follows."""
        return self.train

    def most_workers(self) -> int:
        return max(1, self.train.batch_size // (self.train.accumulation or 1))

    def sizes_passes(self, node: Node, sizes: Sizes) -> bool:
        """Whether a GPU's passes may be fitted to its memory, because the result does not depend on them."""
        return True

    def members(self) -> Sequence[Self]:
        seeds = range(self.train.seed, self.train.seed + self.repeat)
        return [
            self.model_copy(update={"train": self.train.model_copy(update={"seed": seed})}) for seed in seeds
        ]

    def uses(self, label: Any) -> bool:
        """Whether an image with this label is trained and validated on."""
        return True

    def labelled(self, context: Context, rows: Node) -> tuple["Labelled", "Labelled"]:
        """The images to train on, and those to validate on."""

        def usable(part: str) -> Labelled:
            shards, labels = self.part(context, rows, part)
            kept = {
                key: labels[key]
                for key in RowReader(shards).places
                if key in labels and self.uses(labels[key])
            }
            if not kept:
                raise InputError(
                    f"{context.node.name}: no image of '{part}' is readable and has labels that it uses."
                )
            return Labelled(shards, kept)

        return usable("train"), usable("valid")


@dataclass(frozen=True)
class Labelled:
    """The labels of the images that could be read, and the shards that hold those images.

    A model that reads only text has no shards, and its labels carry its inputs too.
    """

    shards: list[Shard]
    labels: dict[str, Any]

    def examples(self, encode: Encode, reader: RowReader) -> "Examples":
        """All workers call it together. `reader` reads the shards."""
        from raycap.training.batches import encoded_together
        from raycap.training.objective import Examples

        targets, ids = encoded_together(encode, list(self.labels.values())), list(self.labels)
        if not self.shards:
            return Examples(targets, np.array)
        return Examples(targets, lambda rows: reader.read([ids[row] for row in rows]))


def train(context: Context, step: TrainingStep, build: Build, data: tuple[Labelled, Labelled]) -> Facts:
    """Leaves the kept epoch's trained weights in the step's result."""
    result, settings, count = context.node.fit, step.train, len(data[0].labels)
    # The shards' headers are read once, here, and not by every worker.
    parts = [(part, RowReader(part.shards)) for part in data]
    work = partial(_work, step, build, parts, context.placement, result, bool(context.on_lap))
    reported = 0

    @cache
    def cut() -> Facts:
        """Told at the first step, while the user can still stop a long training."""
        facts = json.loads(result.read(_CUT, 0)) if result.exists(_CUT) else {}
        context.progress.warn(cut_warnings(context.node, facts | {"images": count}))
        if result.exists(_PLAN):
            context.progress.say(f"{context.node.name}: {json.loads(result.read(_PLAN, 0))}")
        return facts

    def report_epochs(valid_losses: list[float]) -> None:
        nonlocal reported
        while context.on_epoch and reported < len(valid_losses):
            reported += 1
            context.on_epoch(reported, valid_losses[reported - 1])

    with context.counting(settings.last_epoch * count) as meter:

        def watch(news: tuple[int, float, list[float]] | None) -> None:
            context.stop_if_cancelled()
            if news is not None:
                cut()
                steps, loss, valid_losses = news
                epochs, within = divmod(steps, -(-count // settings.batch_size))
                note = f"epoch {epochs + bool(within)}, loss {loss:.3f}"
                note += f", valid {valid_losses[-1]:.3f}" if valid_losses else ""
                meter.update(epochs * count + within * settings.batch_size, note)
                report_epochs(valid_losses)

        _until_it_fits(context, step, work, watch)
    if context.on_lap:
        for name in sorted((laps := result / _SCRATCH / _LAPS).names()):
            for lap in json.loads(laps.read(name)):
                context.on_lap(Lap(*lap))
    facts = cut()
    result.remove(_SCRATCH)
    history = History(**json.loads(result.read(HISTORY)))
    valid_loss = history.kept_loss(settings)
    return facts | {
        "images": count,
        "epochs": len(history.valid_losses),
        "kept_epoch": history.kept_epoch(settings),
        "valid_loss": valid_loss,
        **({"valid_quality": -valid_loss} if history.by_quality else {}),
    }


def _until_it_fits(context: Context, step: TrainingStep, work: Callable[..., None], watch: Any) -> None:
    """A worker that cannot go on leaves another plan, with which all start again from the checkpoint."""
    result, placement, plan = context.node.fit, context.placement, None
    while True:
        # It may also have been left by a trial whose process then ended.
        if result.exists(_NEXT_PLAN):
            why, fields = json.loads(result.read(_NEXT_PLAN, 0))
            plan = Plan(**fields)
            context.progress.say(
                f"{context.node.name}: {why}. Going on from the last checkpoint, in "
                f"{plan.described(step.train, placement.workers)}."
            )
        for name in filter(result.exists, (_PLAN, _NEXT_PLAN)):
            result.remove(name)
        try:
            scratch = (result / _SCRATCH).address
            return context.runner.train(partial(work, plan), placement, scratch, step.train.restarts, watch)
        except RaycapError:
            if not result.exists(_NEXT_PLAN):
                raise


def cut_warnings(node: Node, facts: Facts) -> Iterator[str]:
    if facts.get("cut"):
        yield (
            f"{node.name}: {facts['cut']:,} of {facts['images']:,} training captions are over `max_tokens` "
            f"({getattr(node.step, 'max_tokens', '?')}), and their ends are never trained on. Raise it to "
            "learn them whole."
        )


def _work(
    step: TrainingStep,
    build: Build,
    data: Sequence[tuple[Labelled, RowReader]],
    placement: Placement,
    result: Result,
    timed: bool,
    plan: Plan | None,
    post: Callable[[Any], None],
) -> None:
    try:
        _run(_loop(step, build, data, placement, result, plan), result, timed, post)
    except StartAgain as error:
        result.write(_NEXT_PLAN, json.dumps([error.why, asdict(error.plan)]).encode())
        raise


def _loop(
    step: TrainingStep,
    build: Build,
    data: Sequence[tuple[Labelled, RowReader]],
    placement: Placement,
    result: Result,
    plan: Plan | None,
) -> "Loop":
    import torch

    from raycap.training.card import card_of
    from raycap.training.loop import Loop

    with (precision := PrecisionNotes()).watching():
        device = worker_device(placement, step.precision)
    torch.manual_seed(step.train.seed)
    objective, encode = build(device)
    train, valid = (part.examples(encode, reader) for part, reader in data)
    loop = Loop(
        objective, train, valid, step.training(), device, result, card_of(device, placement.gpus), plan
    )
    if loop.rank == 0:
        precision.leave_in(result)
        if cut := sum(map(objective.is_cut, loop.train.targets)):
            result.write(_CUT, json.dumps({"cut": cut}).encode())
        if loop.is_sized:
            result.write(_PLAN, json.dumps(loop.plan.described(step.train, loop.world)).encode())
    return loop


def _run(loop: "Loop", result: Result, timed: bool, post: Callable[[Any], None]) -> None:
    watch = Stopwatch()
    laps: list[Lap] = []

    def on_step(history: History) -> None:
        post((len(history.losses), history.losses[-1], history.valid_losses))
        if timed:
            laps.append(watch.lap(loop.own_images - sum(lap.images for lap in laps)))

    with watch.running(), closing(loop.sharded):
        loop.run(on_step)
    if timed:
        (result / _SCRATCH / _LAPS).write(f"{loop.rank}.json", json.dumps(laps).encode())


def load_weights(model: Any, result: Result) -> None:
    """Lay a training step's weights over the model that it started from. DeepSpeed is not needed."""
    from raycap.training.objective import load_trained

    load_trained(model, mapped_weights(result))


def mapped_weights(result: Result) -> dict[str, Any]:
    """A training step's weights, which take memory only as they are read."""
    from safetensors.torch import load_file

    # A remote file's copy is removed here, and on POSIX systems its mapping outlives its name.
    with result.local_file(WEIGHTS) as path:
        return load_file(path)
