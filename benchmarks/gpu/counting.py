"""Counting the kernel launches and host syncs that PyTorch code would cost on CUDA, on any device but a CPU."""

import functools
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# Ops that are several CUDA kernels, memsets and copies included. Any other counts as one.
SEVERAL_KERNELS = {
    "_grouped_mm": 2,
    "attend_in_cache": 2,
    "cumsum": 2,
    "embedding_dense_backward": 10,
    "index_add": 2,
    "index_copy": 2,
    "index_put": 2,
    "scatter": 2,
    "scatter_add": 2,
    "constant_pad_nd": 2,
    "sort": 12,
    "topk": 12,
}
_NO_KERNEL = {"_unsafe_view", "lift_fresh", "resize_", "set_", "_local_scalar_dense", "is_pinned", "record_stream"}
# The host waits for these, since it needs their values, or the size of their output.
_SYNCING = {
    "_local_scalar_dense",
    "_unique2",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "unique_consecutive",
    "unique_dim",
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class Work(TorchDispatchMode):
    """Within `with Work() as work`, counts what reaches a device. A custom op is one launch, as is a copy.

    The meta device has no values, so whatever the host reads from it is zeros.
    """

    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()
        """By op. `launches.total()` is their sum."""
        self.syncs: Counter[str] = Counter()
        """The times that the host would wait for the device, by cause."""
        self.outputs: list[tuple[str, tuple[int, ...]]] = []
        """In order, each op that launched and the shape of each of its outputs."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let FlexAttention compile. Otherwise it fails here, and in every later call of the process."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _touches_device(args, kwargs):
            return op(*args, **kwargs)
        # In inference mode, ops such as `linear` and `to` arrive whole.
        if is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        name = op.overloadpacket.__name__
        cause = _why_host_waits(name, args, kwargs)
        if cause:
            self.syncs[cause] += 1
        out = _run(op, name, args, kwargs)
        outputs = _tensors(out)
        is_view = op.is_view or torch.Tag.inplace_view in op.tags
        is_empty = bool(outputs) and not any(output.numel() for output in outputs)
        if not (is_view or is_empty or name in _NO_KERNEL or "empty" in name or op.namespace == "prim"):
            self.launches[name] += SEVERAL_KERNELS.get(name, 1)
            self.outputs += [(name, tuple(output.shape)) for output in outputs]
        return out


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether PyTorch runs an op by calling others, on every device."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return op.namespace != "prim" and has_kernel(op.name(), "CompositeImplicitAutograd")


def flattened(*values: Any) -> list[Any]:
    """Return the items of nested tuples and lists."""
    items = []
    for value in values:
        items += flattened(*value) if isinstance(value, tuple | list) else [value]
    return items


def _tensors(*values: Any) -> list[Tensor]:
    return [leaf for leaf in flattened(*values) if isinstance(leaf, Tensor)]


def _touches_device(args: Any, kwargs: Any) -> bool:
    for leaf in flattened(*args, *kwargs.values()):
        device = leaf.device if isinstance(leaf, Tensor) else leaf
        if isinstance(device, torch.device) and device.type != "cpu":
            return True
    return False


def _why_host_waits(name: str, args: Any, kwargs: Any) -> str | None:
    if name in _SYNCING:
        return name
    if name == "_to_copy":
        return _why_copy_waits(args[0], kwargs.get("device") or args[0].device, kwargs.get("non_blocking", False))
    if name == "copy_":
        return _why_copy_waits(args[1], args[0].device, any(args[2:]) or kwargs.get("non_blocking", False))
    if name in INDEXING and any(tensor.is_cpu for tensor in _tensors(args)):
        return "blocking copy to the device"
    if name in INDEXING and any(index.dtype == torch.bool for index in _tensors(args[1])):
        return "indexing by a mask"
    if name == "repeat_interleave" and kwargs.get("output_size") is None:
        return name
    if name == "_grouped_mm" and args[0].dtype != torch.bfloat16:
        return "grouped_mm outside bf16"
    return None


def _why_copy_waits(source: Tensor, target: torch.device, non_blocking: bool) -> str | None:
    if non_blocking or source.is_cpu == (target.type == "cpu"):
        return None
    return "blocking copy to the device" if source.is_cpu else "copy to the host"


def _run(op: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name == "_local_scalar_dense" and args[0].is_meta:
        return torch.zeros((), dtype=args[0].dtype).item()
    if name == "_to_copy" and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
        return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
    if name == "copy_" and args[1].is_meta and args[0].is_cpu:
        return args[0].zero_()
    return op(*args, **kwargs)
