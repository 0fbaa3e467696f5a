"""A step's loss and figures, on their way from the device. The next step need not wait for them."""

from collections.abc import Mapping

import torch
from torch import Tensor, distributed


class Tally:
    def __init__(self, loss: Tensor, figures: Mapping[str, float], images: int, updates: int) -> None:
        """`loss` and `figures` are this worker's sums, over all the step's updates."""
        self.names, self.images, self.updates = list(figures), images, updates
        sums = torch.tensor(list(figures.values()), dtype=torch.float64)
        if figures:
            distributed.all_reduce(sums := sums.to(loss.device))
        distributed.all_reduce(loss)
        self._loss, self._sums = (each.to("cpu", non_blocking=True) for each in (loss, sums))
        self._arrival = torch.cuda.current_stream(loss.device).record_event() if loss.is_cuda else None

    def read(self) -> tuple[float, dict[str, float]]:
        """The step's loss, and the mean of each figure."""
        if self._arrival:
            self._arrival.synchronize()
        means = (self._sums / self.images / self.updates).tolist()
        return self._loss.item() / self.updates, dict(zip(self.names, means, strict=True))
