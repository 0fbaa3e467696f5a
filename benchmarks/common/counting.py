"""Counts what PyTorch asks of a device. A CPU can skip the large operations, to run a full-size model."""

import mmap
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import current_thread, main_thread
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._guards import active_fake_mode
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.flop_counter import flop_registry

from raycap.decoding.cuda_graphs import Step
from raycap.models.fusing import tensors_in

aten: Any = torch.ops.aten
_LARGE = 2**12
_LAUNCH_NOTHING = {aten._unsafe_view, aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_WAIT = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal}
_GATHER = {aten.embedding, aten.gather, aten.index, aten.index_select}
_SCATTER = {aten.index_copy_, aten.index_fill_, aten.index_put_, aten.scatter_, aten.scatter_add_}


class Counting(TorchDispatchMode):
    """`counts` has `operations`, the `launches` that the host makes for them, `waits`, `bytes` and `flops`.

    The bytes are those of each operation's inputs and outputs, as if no cache held any.
    """

    def __init__(self) -> None:
        super().__init__()
        self.counts, self.is_replaying, self.is_muted = Counter[str](), False, False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def computed(self, function: Any, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.is_view or active_fake_mode():  # The compiler plans a backward pass on fake tensors.
            return function(*args, **(kwargs or {}))
        output, kind = self.computed(function, args, kwargs or {}), function.overloadpacket
        if self.is_muted or kind in _LAUNCH_NOTHING or function.namespace == "profiler":
            return output
        given, made = tensors_in((args, kwargs)), tensors_in(output)
        is_masked = kind is aten.index and any(each.dtype == torch.bool for each in given[1:])
        self.counts["waits"] += kind in _WAIT or is_masked
        if kind in _GATHER:
            given[0] = made[0]
        if kind in _SCATTER:
            given[0] = made[0] = given[-1]
        self.add(1, sum(map(_held_bytes, given + made)))
        if kind in flop_registry:
            self.counts["flops"] += flop_registry[kind](*args, **(kwargs or {}), out_val=output)
        return output

    def add(self, operations: int, moved: int) -> None:
        self.counts.update(
            operations=operations, launches=0 if self.is_replaying else operations, bytes=moved
        )


class Pretending(Counting):
    """An operation on large floats gives zeros of the right shape, in memory that is never touched."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: dict[str, Any] = {}

    def computed(self, function: Any, args: Any, kwargs: Any) -> Any:
        given = tensors_in((args, kwargs))
        may_be_large = "device" in kwargs or any(map(_is_large, given)) or "attention" in function.__name__
        if function.namespace not in ("aten", "prims") or not may_be_large:
            return function(*args, **kwargs)
        if function._schema.is_mutable and function.overloadpacket is not aten._native_batch_norm_legit:
            written = kwargs.get("out", args[0])
            if any(map(_is_large, given)):
                return written if function._schema.returns else None
            return function(*args, **kwargs)
        key = repr(
            (
                function,
                tree_map_only(Tensor, lambda each: (each.shape, each.stride(), each.dtype), (args, kwargs)),
            )
        )
        if key not in self.shapes:
            try:
                self.shapes[key] = function(*tree_map(_on_meta, args), **tree_map(_on_meta, kwargs))
            except (NotImplementedError, RuntimeError):  # The output's size follows from the values.
                return function(*args, **kwargs)
        if "attention" in function.__name__ or any(map(_is_large, given + tensors_in(self.shapes[key]))):
            return tree_map_only(Tensor, _zeros, self.shapes[key])
        return function(*args, **kwargs)

    def recorded(self, step: Step) -> Step:
        """Stands in for a CUDA graph, whose operations take one launch."""

        def replay() -> None:
            self.counts["launches"] += 1
            with mock.patch.object(self, "is_replaying", True):
                step()

        step()
        return replay

    def compiled(self, graph: Any, inputs: list[Any]) -> Any:
        """A backend for `torch.compile`, which counts the kernels that Inductor plans and builds none."""
        from torch._inductor.compile_fx import compile_fx

        planned: Any = self._planned
        return compile_fx(graph, inputs, planned, config_patches={"fallback_random": True})

    def _planned(self, graph: Any, inputs: list[Any], **unused: Any) -> Callable[[list[Any]], Any]:
        from torch._inductor.compile_fx import _recursive_record_original_output_strides, fake_tensor_prop
        from torch._inductor.debug import DebugContext
        from torch._inductor.graph import GraphLowering
        from torch._inductor.scheduler import NopKernelSchedulerNode
        from torch._inductor.virtualized import V

        fakes = fake_tensor_prop(graph, inputs)
        _recursive_record_original_output_strides(graph)
        with (
            DebugContext(),
            V.set_fake_mode(fakes),
            V.set_graph_handler(plan := GraphLowering(graph, inputs)),
        ):
            plan.run(*inputs)
            plan.init_wrapper_code()
            plan._update_scheduler()
            kernels = [each for each in plan.scheduler.nodes if not isinstance(each, NopKernelSchedulerNode)]
            cost = len(kernels), int(sum(each.get_read_write_buffers_sizes() for each in kernels))

        def run(given: list[Any]) -> Any:
            self.add(*cost)
            with mock.patch.object(self, "is_muted", True):
                return graph(*given)

        vars(run)["_boxed_call"] = True
        return run

    @contextmanager
    def as_on_a_gpu(self) -> Iterator[None]:
        """Attention and dropout are one operation each, and reading a tensor's values is a wait."""

        def read(own: Callable[[Tensor], Any], tensor: Tensor) -> Any:
            self.counts["waits"] += current_thread() is main_thread()  # Others collate, on the host.
            return own(tensor)

        as_list = partial(read, Tensor.tolist)
        with ExitStack() as stack:
            stack.enter_context(
                mock.patch.multiple(functional, scaled_dot_product_attention=_attention, dropout=_dropout)
            )
            stack.enter_context(mock.patch.object(Tensor, "tolist", lambda tensor: as_list(tensor)))
            stack.enter_context(mock.patch("torch._dynamo.maybe_mark_dynamic"))
            stack.enter_context(torch._dynamo.config.patch(automatic_dynamic_shapes=False))
            stack.enter_context(self)
            yield


def _is_large(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.numel() > _LARGE


def _held_bytes(tensor: Tensor) -> int:
    """A broadcast axis is read once."""
    return (
        torch.Size(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step).numel()
        * tensor.element_size()
    )


def _on_meta(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device="meta")
    return torch.device("meta") if isinstance(leaf, torch.device) else leaf


def _zeros(like: Tensor) -> Tensor:
    pages = mmap.mmap(-1, like.untyped_storage().nbytes() + 8, mmap.MAP_PRIVATE)
    flat = torch.frombuffer(pages, dtype=like.dtype, count=len(pages) // like.element_size())
    return flat.as_strided(like.shape, like.stride())


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if attn_mask is not None:
        bias = attn_mask.to(query.dtype) if attn_mask.dtype == torch.bool else attn_mask
        attn_mask = bias.expand(*query.shape[:3], key.shape[2])
    return aten._scaled_dot_product_efficient_attention(
        query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale
    )[0]


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return torch.native_dropout(input, p, True)[0] if training and p else input
