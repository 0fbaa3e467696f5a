"""A GPU's memory, pretended on a CPU. It holds what autograd saves, and nothing else."""

import weakref
from contextlib import contextmanager

import torch


class _Saved:
    def __init__(self, tensor):
        self.tensor = tensor


class PretendedCard:
    where = torch.device("cpu")

    def __init__(self, size, holds=float("inf")):
        """It says that it has `size` bytes, and runs out above `holds`."""
        self.size, self.holds, self.held, self.most, self.marked = size, holds, 0, 0, 0

    def room(self):
        return self.size - self.held

    def mark(self):
        self.most = self.marked = self.held

    def peak(self):
        return self.most - self.marked

    def _take(self, count):
        self.held += count
        self.most = max(self.most, self.held)

    def _save(self, tensor):
        saved, whole = _Saved(tensor.detach()), tensor if tensor._base is None else tensor._base
        if not isinstance(whole, torch.nn.Parameter):
            if self.held + tensor.nbytes > self.holds:
                raise torch.OutOfMemoryError("The pretended card is full.")
            self._take(tensor.nbytes)
            weakref.finalize(saved, self._take, -tensor.nbytes)
        return saved

    @contextmanager
    def counting(self):
        with torch.autograd.graph.saved_tensors_hooks(self._save, lambda saved: saved.tensor):
            yield
