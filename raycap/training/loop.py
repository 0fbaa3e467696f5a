"""Trains any objective on the workers of a process group."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from raycap.errors import RaycapError
from raycap.models.devices import Device
from raycap.stopwatch import phase
from raycap.training import batches
from raycap.training.batch_norm import SharedNorm
from raycap.training.card import Card, depends_on_passes, first_plan, least_room, recompute
from raycap.training.checkpoints import Checkpoints
from raycap.training.history import History
from raycap.training.objective import Examples, Explored, Objective
from raycap.training.passes import Doing, Plan, StartAgain, passes_that_fit
from raycap.training.settings import Training
from raycap.training.speedups import Speedups
from raycap.training.tally import Tally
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

    With a `card`, it sizes the passes to that GPU's memory. If that runs out all the same, it raises
    `StartAgain`, which holds the `plan` to start again with: DeepSpeed cannot take back half a pass.
    """

    def __init__(
        self,
        objective: Objective,
        train: Examples,
        valid: Examples,
        settings: Training,
        device: Device,
        workspace: Workspace,
        card: Card | None = None,
        plan: Plan | None = None,
    ) -> None:
        self.objective, self.train, self.valid = objective, train, valid
        self.settings, self.device, self.workspace = settings, device, workspace
        self.rank, self.world = distributed.get_rank(), distributed.get_world_size()
        self.history = History(
            math.ceil(len(train.targets) / settings.batch_size), by_quality=objective.decodes
        )
        self.card, self.is_sized = card, bool(card) and not depends_on_passes(objective)
        self.plan = plan or (
            first_plan(objective, settings, device, card) if card and self.is_sized else Plan.as_set(settings)
        )
        if self.plan.recomputed:
            recompute(objective, self.plan.recomputed)
        with self._retreating("placing"):
            staged = settings.model_copy(update={"zero_stage": self.plan.zero_stage})
            self.sharded = Sharded(objective, staged, device)
        self.speedups: Speedups | None = None
        with ExitStack() as failing:
            failing.callback(self.sharded.close)
            self.norm = SharedNorm(objective, device, fuses=card is not None)
            self.checkpoints = Checkpoints(workspace, self.sharded, self.history, settings)
            if not self.history.is_over(settings):
                if card and self.plan.passes is None:
                    self.plan = replace(self.plan, passes=self._measured_passes(card))
                if self.history.losses:
                    self.checkpoints.restore(self._idle_step)
            failing.pop_all()
        self.speedups = Speedups(objective, card, self.plan) if card else None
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
            self._epoch(epoch, on_step)
            with self.sharded.averaged():
                history.valid_losses.append(self._validate())
            self.save(keep=history.kept_epoch(settings) == epoch + 1)
            on_step(history)

    def _epoch(self, epoch: int, on_step: Callable[[History], None]) -> None:
        history, settings, tallies = self.history, self.settings, deque[Tally]()
        order = batches.epoch_order(len(self.train.targets), settings.seed, epoch)
        steps = batches.cut(self.objective.arrange(order, self.train.targets), settings.batch_size)
        first = len(history.losses)
        for step, share in enumerate(self._shares(self.train, steps[first - epoch * len(steps) :]), first):
            tallies.append(
                self._step(share, step, history.rate(step, settings), (epoch + 1) / settings.epochs)
            )
            self.sharded.update_average(step + 1)
            if self.speedups and self.speedups.are_due():
                self._speed_up(self.speedups, steps[0], history.sure_steps(settings) - step - 1)
            is_last, is_due = ((step + 1) % each == 0 for each in (len(steps), settings.checkpoint_steps))
            # A GPU works on this step while the host reads the one before it, and launches the next.
            while len(tallies) > bool(self.card and not is_last and not is_due):
                self._record(tallies.popleft())
                if is_due and not is_last and not tallies:
                    self.save(keep=False)
                self.checkpoints.check()
                on_step(history)

    def _speed_up(self, speedups: Speedups, typical: Sequence[int], steps_left: int) -> None:
        speedups.fuse(steps_left)  # First, because it reads the clock.
        speedups.update_alone(self.sharded)
        (share,) = self._shares(self.train, [typical])
        speedups.record(self._on_device(share.passes[0][0]), steps_left)

    def _record(self, tally: Tally) -> None:
        loss, figures = tally.read()
        if not math.isfinite(loss):
            raise Diverged(len(self.history.losses) + 1)
        for name, value in figures.items():
            self.history.figures.setdefault(name, []).append(value)
        self.history.losses.append(loss)
        self.own_images += len(range(self.rank, tally.images, self.world))

    @contextmanager
    def _retreating(self, doing: Doing) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            if self.is_sized and (plan := self.plan.smaller(self.settings, self.world, doing)):
                raise StartAgain("out of GPU memory", plan) from error
            raise

    def _measured_passes(self, card: Card) -> int:
        """From two steps on the largest example, which change nothing. The first allocates all that stays."""
        if self.settings.batch_size <= self.world:
            return 1
        targets, buffers, peaks = self.train.targets, self.sharded.buffers(), []
        largest = max(range(len(targets)), key=lambda row: self.objective.size(targets[row]))
        (share,) = self._shares(self.train, [[largest]])
        share = share._replace(passes=[(batch, False) for batch, _ in share.passes])
        self._step(share, 0, 0.0, 0.5, is_trial=True)
        card.mark()
        with self.objective.register_forward_hook(lambda *_: peaks.append(card.peak())):
            self._step(share, 0, 0.0, 0.5, is_trial=True)
        self.sharded.restore(buffers, 0)
        sizes = torch.tensor([peaks[0], card.peak()], dtype=torch.float32, device=self.device.where)
        distributed.all_reduce(sizes, distributed.ReduceOp.MAX)
        row, whole = sizes.tolist()
        return passes_that_fit(self.settings, self.world, row, least_room(card) - (whole - row))

    def _shares(
        self, examples: Examples, steps: Iterable[Sequence[int]], passes: int | None = None
    ) -> Iterator[batches.Share]:
        pinned = self.device.where if self.device.where.type == "cuda" else None
        passes = passes or self.plan.passes or 1
        return batches.shares(
            self.objective, examples, steps, passes, self.rank, self.world, pinned, fixed=bool(self.card)
        )

    def _on_device(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {
            name: each.to(self.device.where, non_blocking=True) if isinstance(each, Tensor) else each
            for name, each in batch.items()
        }

    def _loss(self, batch: dict[str, Any], counts: bool) -> Tensor:
        self.norm.counts = counts
        return self.sharded.loss(self._on_device(batch)) * float(counts)

    def _explored(
        self, share: batches.Share, step: int, progress: float, is_trial: bool
    ) -> Iterator[tuple[Explored, bool]]:
        """Each pass, as late as it can be drawn. ZeRO 3 explores all on one gathering of the weights."""
        if not self.objective.explores:
            yield from ((Explored(batch, dict), counts) for batch, counts in share.passes)
            return
        seed = int(np.random.SeedSequence([self.settings.seed, step]).generate_state(1)[0])
        size = self.plan.searched
        for gathered in batches.cut(share.passes, len(share.passes) if self.plan.zero_stage == 3 else size):
            found: list[Explored] = []
            with self._retreating("drawing"), self.sharded.whole() as model:
                for search in batches.cut(gathered, size):
                    given = [self._on_device(batch) for batch, _ in search]
                    found += self.objective.explore_together(model, given, progress, seed, longest=is_trial)
            yield from zip(found, (counts for _, counts in gathered), strict=True)

    def _step(
        self, share: batches.Share, step: int, rate: float, progress: float, is_trial: bool = False
    ) -> Tally:
        engine = self.sharded.engine
        self.sharded.set_rate(rate)
        total, sums = torch.zeros((), device=self.device.where), dict[str, float]()
        updates = 1 if is_trial else self.objective.updates
        passes = self._explored(share, step, progress, is_trial)
        for index, (explored, counts) in enumerate(list(passes) * updates if updates > 1 else passes):
            seed = np.random.SeedSequence([self.settings.seed, step, index, self.rank])
            torch.manual_seed(int(seed.generate_state(1)[0]))
            engine.train()
            engine.set_gradient_accumulation_boundary((index + 1) % len(share.passes) == 0)
            with self._retreating("learning"):
                loss = self._loss(explored.batch, counts) / share.weight
                total += loss.detach()
                if self.speedups:
                    self.speedups.require_alike()
                self.sharded.backward(loss)
            with self._retreating("placing"):
                self.sharded.end_pass()
            for name, value in explored.figures().items():
                sums[name] = sums.get(name, 0.0) + value * counts
        return Tally(total, sums, share.images, updates)

    @torch.no_grad()
    def _validate(self) -> float:
        self.sharded.engine.eval()
        self.sharded.average_buffers()
        weights = [self.objective.weight(target) for target in self.valid.targets]
        by_length = sorted(range(len(weights)), key=weights.__getitem__)
        total = torch.zeros((), dtype=torch.float64, device=self.device.where)
        if self.objective.decodes:
            # Decoding keeps no activations, so several passes' images fit where one pass would train.
            searches = -(-(self.plan.passes or 1) // self.plan.searched) if self.is_sized else 1
            with self._retreating("drawing"), self.sharded.whole() as model:
                steps = batches.cut(by_length, self.settings.batch_size)
                for share in self._shares(self.valid, steps, searches):
                    for batch, counts in share.passes:
                        total -= self.objective.quality(model, self._on_device(batch)) if counts else 0
            return self._sum_over_workers(total, len(self.history.losses)) / len(weights)
        for share in self._shares(self.valid, batches.cut(by_length, self.settings.batch_size)):
            for batch, counts in share.passes:
                with self._retreating("learning"):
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
