"""A decoding step's attention: by raycap's kernel where that works, and otherwise by PyTorch."""

import logging

import torch
from torch import Tensor
from torch.nn import functional

_TOLERANCE = 0.05
# The kernel keeps all of a head's queries in registers.
_MOST_QUERY_VALUES = 2**13


class CheckedAttention:
    """The kernel's first calls are compared with PyTorch's, since Triton builds it anew for each GPU."""

    def __init__(self) -> None:
        self.has_kernel, self.checks_left = True, 100

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
        if self.has_kernel and takes_kernel(queries, keys, values):
            try:
                from raycap.decoding.beam_attention import attend

                mixed = attend(queries, keys, values, mask, scale)
                if self.checks_left and not (queries.is_cuda and torch.cuda.is_current_stream_capturing()):
                    self.checks_left -= 1
                    plain = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
                    if not (mixed - plain.float()).norm() <= _TOLERANCE * plain.float().norm():
                        raise ArithmeticError("its result differs from PyTorch's")
                return mixed
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Triton may be missing, or lack a C compiler, or not know this GPU.
                self.has_kernel = False
                logging.getLogger(__name__).warning(
                    f"Decoding with PyTorch's slower attention, because Triton failed: {error}"
                )
        return functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)


def takes_kernel(queries: Tensor, keys: Tensor, values: Tensor) -> bool:
    is_small = queries.shape[2] * queries.shape[3] <= _MOST_QUERY_VALUES
    return queries.is_cuda and is_small and queries.dtype == keys.dtype == values.dtype
