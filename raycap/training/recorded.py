"""A whole pass as one CUDA graph. Kernel by kernel, the host launches it slower than a GPU runs it."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from raycap.decoding.cuda_graphs import Step
from raycap.models.fusing import require_close, same_draws
from raycap.training.objective import Objective

MOST_GRAPHS = 24
# A recording costs two plain passes, which a rare shape would never repay.
_SIGHTINGS_TO_RECORD = 3


class _Bare(nn.Module):
    """The objective's loss, without the hooks that DeepSpeed has put around it."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.model, self.loss = objective.model, objective.forward

    def forward(self, **batch: Tensor) -> Tensor:
        return self.loss(**batch)


class _HandedOn(torch.autograd.Function):
    """A loss whose gradient is known already, as one flat tensor for all the weights."""

    @staticmethod
    def forward(context: Any, loss: Tensor, gradient: Tensor, *weights: Tensor) -> Tensor:
        context.gradient, context.shapes = gradient, [each.shape for each in weights]
        return loss.clone()

    @staticmethod
    def backward(context: Any, *pulls: Tensor) -> tuple[Tensor | None, ...]:
        parts = (context.gradient * pulls[0]).split([each.numel() for each in context.shapes])
        return None, None, *(part.view(shape) for part, shape in zip(parts, context.shapes, strict=True))


class _Graph(NamedTuple):
    inputs: dict[str, Tensor]
    replay: Step


class RecordedPass:
    """Stands in for an objective's `forward`. For a training batch of recorded shapes, it replays the
    forward and the backward pass at once, and then only hands the gradients on. Any other training batch is
    launched plainly, but its gradients are handed on in the same order, since other workers may be replaying.

    It records `batch` at once, and other shapes when they have recurred. That leaves the model and the random
    state as they were. It raises ArithmeticError if the first graph differs from plain launches, and
    RuntimeError if a recording fails.
    """

    def __init__(
        self, objective: Objective, batch: dict[str, Tensor], record: Callable[[Step], Step | None]
    ) -> None:
        self.bare, self.objective, self.record = _Bare(objective), objective, record
        self.weights = {name: each for name, each in self.bare.named_parameters() if each.requires_grad}
        like = next(iter(self.weights.values()))
        self.loss = like.new_zeros((), dtype=torch.float32)
        self.gradient = like.new_zeros(sum(each.numel() for each in self.weights.values()))
        self.graphs, self.seen = dict[Hashable, _Graph](), Counter[Hashable]()
        self._add(batch, checked=True)

    def _add(self, batch: dict[str, Tensor], checked: bool = False) -> None:
        inputs = {name: each.clone() for name, each in batch.items()}
        launch = partial(self._compute, inputs)
        buffers = [(each, each.clone()) for each in self.objective.buffers()]
        with same_draws(self.loss):
            if (replay := self.record(launch)) is None:
                raise RuntimeError("an earlier recording has failed on this GPU")
        if checked:
            for found, expected in zip(self._results(replay), self._results(launch), strict=True):
                # A GPU's backward pass adds in no fixed order, and a tagger's pass casts itself to bf16.
                require_close([found], [expected], is_rounded=True)
        for buffer, before in buffers:
            buffer.copy_(before)
        self.graphs[self._key(batch)] = _Graph(inputs, replay)

    def _results(self, step: Step) -> list[Tensor]:
        self.loss.zero_()
        self.gradient.zero_()
        with same_draws(self.loss):
            step()
        return [self.loss.clone(), self.gradient.clone()]

    def _key(self, batch: dict[str, Tensor]) -> Hashable:
        shapes = tuple((name, each.shape, each.dtype) for name, each in batch.items())
        return shapes, hash(tuple(each.data_ptr() for each in self.weights.values()))

    def _graph(self, batch: dict[str, Tensor]) -> _Graph | None:
        self.seen[key := self._key(batch)] += 1
        is_due = self.seen[key] == _SIGHTINGS_TO_RECORD and len(self.graphs) < MOST_GRAPHS
        if is_due and key not in self.graphs and self.objective.is_static(batch):
            self._add(batch)
        return self.graphs.get(key)

    @torch.enable_grad()
    def _compute(self, batch: dict[str, Tensor]) -> None:
        # The weights' own gradients are tied to the stream on which they were made, which cannot be recorded.
        apart = {name: each.detach().requires_grad_() for name, each in self.weights.items()}
        loss = functional_call(self.bare, apart, kwargs=batch)
        gradients = torch.autograd.grad(loss, list(apart.values()), materialize_grads=True)
        self.loss.copy_(loss.detach())
        torch.cat([each.flatten() for each in gradients], out=self.gradient)

    def __call__(self, **batch: Tensor) -> Tensor:
        if not (self.objective.training and torch.is_grad_enabled()):
            return self.bare.loss(**batch)
        if graph := self._graph(batch):
            for name, each in batch.items():
                graph.inputs[name].copy_(each)
            graph.replay()
        else:
            self._compute(batch)
        return _HandedOn.apply(self.loss, self.gradient, *self.weights.values())
