"""Fuses a layer's many small kernels with `torch.compile`. All layers of a kind share one compilation.

PyTorch keeps what it has compiled on disk, in `TORCHINDUCTOR_CACHE_DIR`, so a later process only traces.
"""

import logging
import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

COMPILE = "RAYCAP_COMPILE"
"""The variable that turns fused layers and the towers' fast paths off, with 0."""
BACKEND = "inductor"

# Roughly, with an empty cache: the seconds of compiling, and the share of the plain time that it saves.
_COSTS = {"tower": (15, 0.15), "decoding": (15, 0.3), "training": (40, 0.25)}
_MOST_VARIANTS = 64
# With these, dropout draws the masks that it would draw uncompiled, so fusing changes only the rounding.
_OPTIONS = {"fallback_random": True}


def may_fuse(where: torch.device) -> bool:
    return where.type == "cuda" and os.environ.get(COMPILE) != "0"


def repays(work: str, plain_seconds: float) -> bool:
    """Whether fusing gains more than it costs, in a `tower`, `decoding` or `training` of this length."""
    cost, saved = _COSTS[work]
    return saved * plain_seconds > cost


class Fused:
    """A function of modules and tensors, compiled as one graph for any length of the tensors' first axis.

    The first call of each kind is compared with the plain function, gradients included. If they differ, or
    the compiler fails, it warns and is the plain function from then on. The function must leave its
    arguments as they are. Hooks on the modules inside, as ZeRO 3 has them, cannot be compiled.
    """

    fallbacks = 0
    """How many have fallen back in this process."""

    def __init__(self, plain: Callable[..., Any], name: str) -> None:
        self.plain, self.name, self.checked = plain, name, set[Hashable]()
        options: Any = _OPTIONS if BACKEND == "inductor" else None
        self.compiled: Any = torch.compile(plain, fullgraph=True, backend=BACKEND, options=options)
        """None once it has fallen back."""
        self.failure: str | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Fused":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.compiled is None:
            return self.plain(*args, **kwargs)
        try:
            if (kind := _kind(tree_leaves((args, kwargs)))) not in self.checked:
                self._check(args, kwargs)
                self.checked.add(kind)
            return self._fast(*args, **kwargs)
        except Exception as error:  # The compiler may lack a C compiler, or not know this GPU or this layer.
            # Activation checkpointing ends its second pass early, by an exception.
            if isinstance(error, torch.OutOfMemoryError) or type(error).__name__ == "_StopRecomputationError":
                raise
            reason = str(error).strip().partition("\n")[0]
        output = self.plain(*args, **kwargs)  # If this fails too, the compiler was not at fault.
        self.give_up(reason)
        return output

    def give_up(self, reason: str) -> None:
        self.compiled, self.failure = None, reason
        Fused.fallbacks += 1
        logging.getLogger(__name__).warning(f"Running {self.name} unfused, which is slower: {reason}")

    def _fast(self, *args: Any, **kwargs: Any) -> Any:
        for each in tensors_in((args, kwargs)):
            if each.ndim and not isinstance(each, nn.Parameter):
                torch._dynamo.maybe_mark_dynamic(each, 0)
        with torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS):
            return self.compiled(*args, **kwargs)

    def _check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        found, expected = (_results(each, args, kwargs) for each in (self._fast, self.plain))
        require_close(found, expected)


def fuse_layers(layers: Iterable[nn.Module]) -> list[Fused]:
    """Compile each module's own `forward`. Its names, its weights and the hooks on it stay as they are."""
    fused: dict[type[nn.Module], Fused] = {}
    for layer in layers:
        if (kind := type(layer)) not in fused:
            fused[kind] = Fused(own_forward, kind.__name__)
        vars(layer)["forward"] = partial(fused[kind], layer)
    return list(fused.values())


def own_forward(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


def tensors_in(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


@contextmanager
def same_draws(like: Tensor) -> Iterator[None]:
    """Afterwards the random state is as it was, so that a check leaves no trace in training."""
    with torch.random.fork_rng([like.device] if like.is_cuda else []):
        yield


def require_close(found: list[Tensor], expected: list[Tensor], is_rounded: bool = False) -> None:
    """Raises ArithmeticError unless they differ by rounding alone.

    `is_rounded` says that results in fp32 may have been computed in bf16.
    """
    exact = not is_rounded and all(each.dtype == torch.float32 for each in expected)
    tolerance = 2e-3 if exact and not torch.is_autocast_enabled(expected[0].device.type) else 5e-2
    # A gradient that is zero but for rounding, as that of the keys' bias, has no relative error.
    floor = 1e-3 * max(float(each.float().norm()) for each in expected)
    for one, other in zip(found, expected, strict=True):
        error, size = (float(each.norm()) for each in (one.float() - other.float(), other.float()))
        if one.shape != other.shape or not error <= tolerance * max(size, floor):
            raise ArithmeticError("its result differs from the ordinary code's")


def _kind(leaves: list[Any]) -> Hashable:
    def described(leaf: Any) -> tuple[Any, ...]:
        if isinstance(leaf, Tensor):
            return leaf.dtype, leaf.ndim, leaf.requires_grad
        return type(leaf), getattr(leaf, "training", None)

    return torch.is_grad_enabled(), *map(described, leaves)


def _results(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The outputs, and the gradients of all that has one."""

    def apart(given: Tensor) -> Tensor:
        is_weight = isinstance(given, nn.Parameter)
        return given if is_weight else given.detach().requires_grad_(given.requires_grad)

    args, kwargs = tree_map_only(Tensor, apart, (args, kwargs))
    leaves = tree_leaves((args, kwargs))
    tensors = tensors_in(leaves)
    weights = [weight for each in leaves if isinstance(each, nn.Module) for weight in each.parameters()]
    # Hooks of its own hide this pass from activation checkpointing, which counts what is saved.
    with same_draws(tensors[0]), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda each: each):
        outputs = tensors_in(function(*args, **kwargs))
        if ends := [each for each in outputs if each.requires_grad]:
            starts = [each for each in (*tensors, *weights) if each.requires_grad]
            pulls = [torch.randn(each.shape, dtype=each.dtype, device=each.device) for each in ends]
            gradients = torch.autograd.grad(ends, starts, pulls, allow_unused=True)
            outputs += [each for each in gradients if each is not None]
    return [each.detach() for each in outputs]
