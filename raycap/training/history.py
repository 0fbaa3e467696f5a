"""A training run's losses so far. The learning rate and early stopping follow from them."""

import math
from dataclasses import dataclass, field

from raycap.training.settings import Training


@dataclass
class History:
    steps_per_epoch: int
    losses: list[float] = field(default_factory=list)
    """One for each optimizer step."""
    valid_losses: list[float] = field(default_factory=list)
    """One for each finished epoch. An objective that validates by a quality gives its negative."""
    figures: dict[str, list[float]] = field(default_factory=dict)
    """What else the objective reports, with a mean for each optimizer step."""
    by_quality: bool = False
    start_loss: float | None = None
    """That of validation before the first step, if the starting model may be kept."""

    @property
    def best_epoch(self) -> int:
        """Counted from 1. The earliest wins a tie."""
        return self.valid_losses.index(min(self.valid_losses)) + 1

    def kept_epoch(self, settings: Training) -> int:
        """0 is the starting model."""
        if self.start_loss is not None and self.start_loss <= min(self.valid_losses):
            return 0
        return len(self.valid_losses) if settings.keep == "last" else self.best_epoch

    def kept_loss(self, settings: Training) -> float:
        return [self.start_loss or 0.0, *self.valid_losses][self.kept_epoch(settings)]

    def is_over(self, settings: Training) -> bool:
        epochs = len(self.valid_losses)
        stale = epochs > 0 and settings.patience is not None and epochs - self.best_epoch >= settings.patience
        return stale or epochs >= settings.last_epoch

    def sure_steps(self, settings: Training) -> int:
        """How many there will be in all, even if validation improves no more."""
        best = self.best_epoch if self.valid_losses else 1
        patient = settings.last_epoch if settings.patience is None else best + settings.patience
        return self.steps_per_epoch * min(settings.last_epoch, patient)

    def rate(self, step: int, settings: Training) -> float:
        """The learning rate of a step, counted from 0."""
        rate = settings.learning_rate * min(1.0, (step + 1) / max(settings.warmup_steps, 1))
        for epoch in self.drops(settings):
            rate *= settings.plateau_factor if epoch <= step // self.steps_per_epoch else 1
        if settings.schedule == "cosine":
            return rate * (1 + math.cos(math.pi * step / (settings.epochs * self.steps_per_epoch))) / 2
        return rate

    def drops(self, settings: Training) -> list[int]:
        """The epochs after which the rate was lowered."""
        drops, best, waited = list(settings.drops), math.inf, 0
        for epoch, loss in enumerate(self.valid_losses if settings.schedule == "plateau" else (), 1):
            best, waited = (loss, 0) if loss < best else (best, waited + 1)
            if waited >= settings.plateau_patience:
                drops, waited = [*drops, epoch], 0
        return drops
