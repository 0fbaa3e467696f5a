"""TensorBoard curves."""

from pathlib import Path
from tempfile import TemporaryDirectory

from tensorboardX import SummaryWriter

from raycap.training.history import History
from raycap.training.settings import Training


def events_since(first: int, history: History, settings: Training) -> bytes:
    """An event file for the steps after `first`."""
    with TemporaryDirectory() as folder:
        with SummaryWriter(folder) as writer:
            for step in range(first, len(history.losses)):
                writer.add_scalar("loss/train", history.losses[step], step + 1)
                writer.add_scalar("learning_rate", history.rate(step, settings), step + 1)
                for name, values in history.figures.items():
                    writer.add_scalar(f"train/{name}", values[step], step + 1)
            for epoch, loss in enumerate(history.valid_losses, 1):
                if epoch * history.steps_per_epoch > first:
                    writer.add_scalar("loss/valid", loss, epoch * history.steps_per_epoch)
        return next(Path(folder).iterdir()).read_bytes()
