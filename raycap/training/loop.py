"""Trains any objective on the workers of a process group."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any, Protocol

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor, distributed

from raycap.errors import RaycapError
from raycap.models.devices import Device
from raycap.stopwatch import phase
from raycap.training import batches
from raycap.training.curves import events_since
from raycap.training.history import History
from raycap.training.objective import Examples, Objective, load_trained
from raycap.training.settings import CHECKPOINT, HISTORY, WEIGHTS, Training
from raycap.training.zero import Sharded

_FIGURES = "history/figures/"


class Workspace(Protocol):
    """Files that every worker sees. A write is all or nothing."""

    def exists(self, name: str) -> bool: ...
    def read(self, name: str) -> bytes: ...
    def write(self, name: str, content: bytes) -> None: ...


class Diverged(RaycapError):
    def __init__(self, step: int) -> None:
        super().__init__(step)

    def __str__(self) -> str:
        return (
            f"Training gave NaN or infinity at step {self.args[0]}. The last good checkpoint is kept. "
            "Lower train.learning_rate or set train.clip."
        )


class Loop:
    """Leaves the kept epoch's weights, the losses and the curves in the workspace.

    The order of the data and the random state of each pass follow from the seed and the step, so a
    checkpoint's step number restores both.
    """

    def __init__(
        self,
        objective: Objective,
        train: Examples,
        valid: Examples,
        settings: Training,
        device: Device,
        workspace: Workspace,
    ) -> None:
        self.objective, self.train, self.valid = objective, train, valid
        self.settings, self.device, self.workspace = settings, device, workspace
        self.rank, self.world = distributed.get_rank(), distributed.get_world_size()
        self.history = History(
            math.ceil(len(train.targets) / settings.batch_size), by_quality=objective.decodes
        )
        if settings.activation_checkpointing:
            objective.checkpoint_activations()
        saved = load(workspace.read(CHECKPOINT)) if workspace.exists(CHECKPOINT) else {}
        load_trained(objective.model, {name: each for name, each in saved.items() if "/" not in name})
        self.sharded = Sharded(objective, settings, device)
        if saved:
            self._resume(saved)
        self.saved_steps = len(self.history.losses)
        self.own_images = 0
        """How many this worker has trained on."""

    def run(self, on_step: Callable[[History], None] = lambda history: None) -> History:
        history, settings = self.history, self.settings
        while not history.is_over(settings):
            epoch = len(history.valid_losses)
            order = batches.epoch_order(len(self.train.targets), settings.seed, epoch)
            order = self.objective.arrange(order, self.train.targets)
            done = len(history.losses) - epoch * history.steps_per_epoch
            for share in self._shares(self.train, batches.cut(order, settings.batch_size)[done:]):
                step = len(history.losses)
                loss, figures = self._step(
                    share, step, history.rate(step, settings), (epoch + 1) / settings.epochs
                )
                for name, value in figures.items():
                    history.figures.setdefault(name, []).append(value)
                history.losses.append(loss)
                self.own_images += len(range(self.rank, share.images, self.world))
                if (step + 1) % settings.checkpoint_steps == 0 and (step + 1) % history.steps_per_epoch:
                    self._save(export=False)
                on_step(history)
            history.valid_losses.append(self._validate())
            self._save(export=history.kept_epoch(settings) == epoch + 1)
            on_step(history)
        if self.rank == 0:
            self.workspace.write(HISTORY, json.dumps(asdict(history)).encode())
        return history

    def _shares(self, examples: Examples, steps: Iterable[Sequence[int]]) -> Iterator[batches.Share]:
        passes, pinned = (
            self.settings.accumulation,
            self.device.where if self.device.where.type == "cuda" else None,
        )
        return batches.shares(self.objective, examples, steps, passes, self.rank, self.world, pinned)

    def _on_device(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {
            name: each.to(self.device.where, non_blocking=True) if isinstance(each, Tensor) else each
            for name, each in batch.items()
        }

    def _loss(self, batch: dict[str, Any], counts: bool) -> Tensor:
        return self.sharded.engine(**self._on_device(batch)) * float(counts)

    def _explored(
        self, share: batches.Share, step: int, progress: float
    ) -> Iterator[tuple[dict[str, Any], bool, dict[str, float]]]:
        """Each pass just before it is learnt from. ZeRO 3 explores all on one gathering of the weights."""
        if not self.objective.explores:
            yield from ((batch, counts, {}) for batch, counts in share.passes)
            return
        seed = int(np.random.SeedSequence([self.settings.seed, step]).generate_state(1)[0])
        for group in [share.passes] if self.settings.zero_stage == 3 else [[each] for each in share.passes]:
            with self.sharded.whole() as model:
                found = [
                    self.objective.explore(model, self._on_device(batch), progress, seed)
                    for batch, _ in group
                ]
            for (batch, figures), (_, counts) in zip(found, group, strict=True):
                yield batch, counts, figures

    def _step(
        self, share: batches.Share, step: int, rate: float, progress: float
    ) -> tuple[float, dict[str, float]]:
        """The step's loss, and the mean of each figure that exploring gave."""
        engine = self.sharded.engine
        self.sharded.set_rate(rate)
        total, sums = torch.zeros((), device=self.device.where), torch.zeros((), dtype=torch.float64)
        for index, (batch, counts, figures) in enumerate(self._explored(share, step, progress)):
            sums = sums + torch.tensor(list(figures.values()), dtype=torch.float64) * counts
            seed = np.random.SeedSequence([self.settings.seed, step, index, self.rank])
            torch.manual_seed(int(seed.generate_state(1)[0]))
            engine.train()
            loss = self._loss(batch, counts) / share.weight
            total += loss.detach()
            # DeepSpeed averages over workers and passes, but these shares of the loss must add up.
            engine.backward(loss * (self.world * len(share.passes)))
            engine.step()
        if figures:
            distributed.all_reduce(sums := sums.to(self.device.where))
        means = dict(zip(figures, (sums / share.images).tolist(), strict=True))
        return self._sum_over_workers(total, step + 1), means

    @torch.no_grad()
    def _validate(self) -> float:
        self.sharded.engine.eval()
        self.sharded.average_buffers()
        weights = [self.objective.weight(target) for target in self.valid.targets]
        by_length = sorted(range(len(weights)), key=weights.__getitem__)
        total = torch.zeros((), dtype=torch.float64, device=self.device.where)
        if self.objective.decodes:
            with self.sharded.whole() as model:
                # Decoding keeps no activations, so a worker's whole share fits where one pass would train.
                steps = batches.cut(by_length, self.settings.batch_size)
                for share in batches.shares(self.objective, self.valid, steps, 1, self.rank, self.world):
                    for batch, counts in share.passes:
                        total -= self.objective.quality(model, self._on_device(batch)) if counts else 0
            return self._sum_over_workers(total, len(self.history.losses)) / len(weights)
        for share in self._shares(self.valid, batches.cut(by_length, self.settings.batch_size)):
            for batch, counts in share.passes:
                total += self._loss(batch, counts)
        return self._sum_over_workers(total, len(self.history.losses)) / sum(weights)

    def _sum_over_workers(self, value: Tensor, step: int) -> float:
        distributed.all_reduce(value)
        if not value.isfinite():
            raise Diverged(step)
        return value.item()

    @phase("write")
    def _save(self, export: bool) -> None:
        history, weights, moments = self.history, self.sharded.weights(), self.sharded.moments()
        # A finite loss can still give gradients that spoil the weights.
        extremes = float(sum(each.abs().max().item() for each in weights.values()))
        self._sum_over_workers(torch.tensor(extremes, device=self.device.where), len(history.losses))
        if self.rank == 0:
            if export:
                self.workspace.write(WEIGHTS, save(weights))
            events = events_since(self.saved_steps, history, self.settings)
            self.workspace.write(f"curves/events.out.tfevents.{self.saved_steps:010d}", events)
            curves = {"history/losses": history.losses, "history/valid_losses": history.valid_losses}
            curves |= {_FIGURES + name: values for name, values in history.figures.items()}
            losses = {name: torch.tensor(values, dtype=torch.float64) for name, values in curves.items()}
            self.workspace.write(CHECKPOINT, save(weights | moments | losses))
        self.saved_steps = len(history.losses)

    def _resume(self, saved: dict[str, Tensor]) -> None:
        self.history.losses = saved["history/losses"].tolist()
        self.history.valid_losses = saved["history/valid_losses"].tolist()
        self.history.figures = {
            name.removeprefix(_FIGURES): each.tolist()
            for name, each in saved.items()
            if name.startswith(_FIGURES)
        }
        # A step at rate zero moves no weight, and makes the optimizer allocate its state.
        for share in self._shares(
            self.train, [range(min(self.settings.batch_size, len(self.train.targets)))]
        ):
            self._step(share, len(self.history.losses), 0.0, 0.5)
        self.sharded.restore(saved, len(self.history.losses))
