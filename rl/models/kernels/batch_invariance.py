"""Forward passes on a CPU in which a token's result does not depend on what else is in the batch.

Libraries choose the order of a sum by a tensor's shape, and compute the tail of a vector by other code than the rest.
That changes only the last bit, but rounding to MXFP8 can turn a last bit into a sixteenth, and so into another reply.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ninefold.rl.models.kernels import native

_active = ContextVar("batch_invariant", default=False)
_SHAPE_DEPENDENT = frozenset(
    {
        *("linear", "matmul", "bmm", "addmm", "baddbmm", "einsum", "conv1d", "scaled_dot_product_attention"),
        *("sigmoid", "logsigmoid", "log_sigmoid", "silu", "gelu", "tanh", "softplus"),
    }
)
_NARROW = (torch.float32, torch.bfloat16)


@contextlib.contextmanager
def batch_invariant() -> Iterator[None]:
    """Make this thread's forward passes batch-invariant. It is slower, has no gradients, and is for serving."""
    previous = _active.set(True)
    try:
        with _FixedOrder():
            yield
    finally:
        _active.reset(previous)


def is_batch_invariant() -> bool:
    """Whether this thread is inside `batch_invariant`."""
    return _active.get()


class _FixedOrder(TorchFunctionMode):
    """Sends linear layers to our kernel, which sums each row in one order, and runs the other culprits in fp64.

    Their differences are then some 2^-29 of a last bit, and rounding the result removes them.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") not in _SHAPE_DEPENDENT:
            return func(*args, **kwargs)
        if func is nn.functional.linear and not kwargs and args[0].numel() and native.covers(args[0]):
            return _linear(*args)
        narrow = next(filter(_is_narrow, args), None)
        if narrow is None or kwargs.get("inplace") or "out" in kwargs:
            return func(*args, **kwargs)
        return func(*map(_widened, args), **{key: _widened(value) for key, value in kwargs.items()}).to(narrow.dtype)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # The kernel takes bare pointers.
    if weight.dtype != x.dtype or weight.shape[1:] != x.shape[-1:]:
        return nn.functional.linear(x, weight, bias)
    out = x.new_empty(*x.shape[:-1], len(weight))
    native.call("thin_linear", x.contiguous(), weight.contiguous(), out, x.shape[:-1].numel(), *weight.shape)
    return out if bias is None else out + bias


def _is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.dtype in _NARROW


def _widened(value: Any) -> Any:
    return value.double() if _is_narrow(value) else value
