"""Trains any objective on the workers of a process group."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from raycap.errors import RaycapError
from raycap.models.devices import Device
from raycap.stopwatch import phase
from raycap.training import batches
from raycap.training.batch_norm import SharedNorm
from raycap.training.checkpoints import Checkpoints
from raycap.training.history import History
from raycap.training.objective import Examples, Objective
from raycap.training.settings import Training
from raycap.training.workspace import Workspace
from raycap.training.zero import MASTER, Sharded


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
        self.sharded = Sharded(objective, settings, device)
        self.norm = SharedNorm(objective)
        self.checkpoints = Checkpoints(workspace, self.sharded, self.history, settings)
        if self.history.losses and not self.history.is_over(settings):
            self.checkpoints.restore(self._idle_step)
        self.own_images = 0
        """How many this worker has trained on."""

    def run(self, on_step: Callable[[History], None] = lambda history: None) -> History:
        try:
            self._train(on_step)
            with phase("write"):
                self.checkpoints.finish()
        except Diverged:
            # The first worker to raise ends them all, so each lets the last good checkpoint arrive.
            self.checkpoints.wait()
            distributed.barrier()
            raise
        finally:
            self.checkpoints.close()
        return self.history

    def _train(self, on_step: Callable[[History], None]) -> None:
        history, settings = self.history, self.settings
        if settings.keep == "best_or_start" and not history.losses:
            history.start_loss = self._validate()
            self.save(keep=True)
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
                self.sharded.update_average(len(history.losses))
                self.own_images += len(range(self.rank, share.images, self.world))
                if (step + 1) % settings.checkpoint_steps == 0 and (step + 1) % history.steps_per_epoch:
                    self.save(keep=False)
                self.checkpoints.check()
                on_step(history)
            with self.sharded.averaged():
                history.valid_losses.append(self._validate())
            self.save(keep=history.kept_epoch(settings) == epoch + 1)
            on_step(history)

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
        self.norm.counts = counts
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
        updates, passes = self.objective.updates, self._explored(share, step, progress)
        for index, (batch, counts, figures) in enumerate(list(passes) * updates if updates > 1 else passes):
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
        means = dict(zip(figures, (sums / share.images / updates).tolist(), strict=True))
        return self._sum_over_workers(total, step + 1) / updates, means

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
    def save(self, keep: bool) -> None:
        """Start a checkpoint, which is stored while training goes on. `keep` makes its weights the result."""
        self.checkpoints.wait()
        self.sharded.average_buffers()
        # A finite loss can still give gradients that spoil the weights.
        state = [each.values for each in self.sharded.fragments(MASTER).values()]
        sums = [
            each.sum().float().to(self.device.where) for each in (*state, *self.sharded.buffers().values())
        ]
        self._sum_over_workers(sum(sums, torch.zeros((), device=self.device.where)), len(self.history.losses))
        self.checkpoints.save(keep)

    def _idle_step(self) -> None:
        rows = range(min(self.settings.batch_size, len(self.train.targets)))
        for share in self._shares(self.train, [rows]):
            self._step(share, len(self.history.losses), 0.0, 0.5)
