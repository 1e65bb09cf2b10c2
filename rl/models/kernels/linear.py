"""A linear layer, with CPU kernels for where PyTorch's matmuls are slow: for few rows, and on AMD's processors."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ninefold.rl.models.kernels import native
from ninefold.rl.models.kernels.batch_invariance import is_batch_invariant

_MOST_THIN_ROWS = 48
_NARROWEST_FOR_OWN_MATMUL = 512
"""With narrower weights, PyTorch is the faster."""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, gradient: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`, where `x` is [rows, inputs].

    If there is a `gradient`, the backward pass adds the weight's to it in place, and autograd gets none.
    """
    rows = x.shape[0]
    if 0 < rows <= _MOST_THIN_ROWS and not torch.is_grad_enabled() and native.covers(x):
        out = x.new_empty(rows, weight.shape[0])
        native.call("thin_linear", x.contiguous(), weight, out, rows, *weight.shape)
    elif gradient is not None or _takes_own_matmul(weight):
        out = _Linear.run(x, weight, gradient)
    else:
        return nn.functional.linear(x, weight, bias)
    return out if bias is None else out + bias


def _torch_matmul(a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
    """Return `a @ b`, or `total` after adding that to it."""
    return a @ b if total is None else total.addmm_(a, b)


def _own_matmul(a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
    """The C++ twin of `_torch_matmul`."""
    out = a.new_empty(a.shape[0], b.shape[1]) if total is None else total
    # The kernel takes bare pointers.
    assert (*out.shape, a.shape[1]) == (a.shape[0], b.shape[1], b.shape[0])
    assert a.dtype == b.dtype == out.dtype
    a_memory, a_transposed = _memory_of(a)
    b_memory, b_transposed = _memory_of(b)
    native.call("matmul", out, a_memory, b_memory, *out.shape, a.shape[1], a_transposed, b_transposed, out is total)
    return out


def _memory_of(matrix: Tensor) -> tuple[Tensor, bool]:
    """Return a matrix or its transpose as a contiguous tensor, and whether it is the transpose."""
    return (matrix.T, True) if matrix.T.is_contiguous() else (matrix.contiguous(), False)


def _takes_own_matmul(weight: Tensor) -> bool:
    is_wide = min(weight.shape) >= _NARROWEST_FOR_OWN_MATMUL
    return is_wide and weight.is_cpu and weight.dtype == torch.float32 and _mkl_is_slow() and not is_batch_invariant()


@functools.cache
def _mkl_is_slow() -> bool:
    library = native.library(torch.float32)
    return library is not None and torch.backends.mkl.is_available() and bool(library.is_amd_with_avx2())


class _Linear(native.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, gradient: Tensor | None) -> Tensor:
        # Only the weight's gradient needs the input, and an adapter's weights have none.
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.gradient = gradient
        ctx.matmul = _own_matmul if _takes_own_matmul(weight) else _torch_matmul
        out: Tensor = ctx.matmul(x, weight.T)
        return out

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        d_x = ctx.matmul(d_out[0], weight) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return d_x, None, None
        if ctx.gradient is None:
            return d_x, ctx.matmul(d_out[0].T, x), None
        ctx.matmul(d_out[0].T, x, total=ctx.gradient)
        return d_x, None, None
