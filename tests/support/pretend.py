"""A pretend accelerator: values on the CPU, behind another device type, which refuses what CUDA refuses.

    def test_something(pretend):            # or `gpu`, to run on a real one too
        x = torch.ones(4, device=pretend)
        with Work() as work:
            x.sum().item()
        assert (work.launches.total(), work.syncs.total()) == (1, 1)

It borrows the device type `lazy`, which every build of PyTorch has and nothing here uses. A backend of our own would
become the process's accelerator for good, and change what FSDP and torch.distributed do in later tests.
"""

import contextlib
import importlib
import types
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from benchmarks.gpu.counting import INDEXING, Work, flattened, is_composite

__all__ = ["NAME", "Work", "pretend_device"]

NAME = "lazy"
_CPU = torch.device("cpu")
_MATMULS = {"mm", "bmm", "addmm", "baddbmm", "mv", "dot"}


@contextlib.contextmanager
def pretend_device():
    """Give the name of a device that works within this block, on this thread."""
    optimizer = importlib.import_module("torch.optim.optimizer")
    is_autocast_enabled = torch.is_autocast_enabled
    with (
        mock.patch.object(torch, NAME, _device_module(), create=True),
        mock.patch.object(torch, "is_autocast_enabled", lambda *name: name != (NAME,) and is_autocast_enabled(*name)),
        mock.patch.object(optimizer, "_get_fused_kernels_supported_devices", lambda: [NAME, "cpu", "cuda"]),
        torch.autograd.set_multithreading_enabled(False),
        _PretendMode(),
    ):
        # Otherwise `torch.tensor(list, device=...)` goes to the device without passing through any mode.
        torch._C._set_only_lift_cpu_tensors(True)
        try:
            yield NAME
        finally:
            torch._C._set_only_lift_cpu_tensors(False)


class PretendTensor(torch.Tensor):
    """A tensor on the pretend device. Its values are in `on_host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, on_host):
        # An inference tensor could not be a view of an ordinary one.
        with torch.inference_mode(False):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls,
                on_host.shape,
                strides=on_host.stride(),
                storage_offset=on_host.storage_offset(),
                dtype=on_host.dtype,
                device=torch.device(NAME, 0),
            )
        tensor.on_host = on_host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _dispatch(op, args, kwargs or {})

    def __repr__(self):
        return f"PretendTensor({self.on_host})"

    def __deepcopy__(self, memo):
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __getitem__(self, index):
        return super().__getitem__(_mapped(np.ndarray, torch.from_numpy, index))

    def __setitem__(self, index, value):
        super().__setitem__(_mapped(np.ndarray, torch.from_numpy, index), value)

    def data_ptr(self):
        return self.on_host.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError("can't convert a device tensor to numpy. Use Tensor.cpu() first.")


class _PretendMode(TorchDispatchMode):
    """Catches the ops that make a tensor on the device, and so have none of ours among their arguments."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _dispatch(op, args, kwargs or {})


def _dispatch(op, args, kwargs):
    leaves = flattened(*args, *kwargs.values())
    ours = [leaf for leaf in leaves if isinstance(leaf, PretendTensor)]
    if not ours and not any(isinstance(leaf, torch.device) and leaf.type == NAME for leaf in leaves):
        return op(*args, **kwargs)
    if is_composite(op):
        with _PretendMode():
            return op.decompose(*args, **kwargs)
    _refuse_what_cuda_does(op, args, leaves)

    host_args = _mapped(PretendTensor, _unwrap, args)
    host_kwargs = {name: _mapped(PretendTensor, _unwrap, value) for name, value in kwargs.items()}
    target = kwargs.get("device") or torch.device(NAME)
    if "device" in kwargs and target.type == NAME:
        host_kwargs["device"] = _CPU
    if host_kwargs.get("non_blocking"):
        host_kwargs["non_blocking"] = False
    with torch.inference_mode(False), torch.no_grad():
        out = op(*host_args, **host_kwargs)

    if torch.Tag.inplace_view in op.tags:
        return return_and_correct_aliasing(op, args, kwargs, args[0])
    if target.type != NAME or (op is torch.ops.aten.copy_.default and args[0].is_cpu):
        return out
    written = {id(tensor.on_host): tensor for tensor in ours} if op._schema.is_mutable else {}
    return _mapped(torch.Tensor, lambda each: written[id(each)] if id(each) in written else _wrap(each), out)


def _mapped(kind, change, value):
    """Change each `kind` in nested tuples and lists. PyTorch's `tree_map_only` would double the time of an op."""
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)([_mapped(kind, change, each) for each in value])
    return change(value) if isinstance(value, kind) else value


def _unwrap(tensor):
    return tensor.on_host


def _wrap(on_host):
    if on_host.is_sparse:
        raise NotImplementedError("the pretend device has no sparse tensors")
    return PretendTensor(on_host)


def _refuse_what_cuda_does(op, args, leaves):
    name = op.overloadpacket.__name__
    if name in ("copy_", "_to_copy") or name.endswith("_like") or name.startswith("new_"):
        return
    strangers = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and not isinstance(leaf, PretendTensor)]
    if name in INDEXING and isinstance(args[0], PretendTensor):
        strangers = [tensor for tensor in strangers if not any(tensor is index for index in args[1])]
    # A CPU scalar can be an operand of PyTorch's own ops, but it cannot be written to.
    takes_scalars = op.namespace == "aten" and not (op._schema.is_mutable and any(args[0] is s for s in strangers))
    if any(tensor.ndim or not takes_scalars for tensor in strangers):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    if any(isinstance(leaf, torch.Generator) for leaf in leaves):
        raise RuntimeError(f"Expected a generator of the device, but found a CPU's, in {op}")
    if name in _MATMULS and not args[0].is_floating_point():
        raise RuntimeError(f"{op} is not implemented for {args[0].dtype}")


def _device_module():
    """What PyTorch expects of `torch.cuda` and its like. Random numbers come from the CPU's generator."""
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda index: contextlib.nullcontext(),
        synchronize=lambda device=None: None,
        get_rng_state=lambda device=None: torch.zeros(0),
        set_rng_state=lambda state, device=None: None,
    )
    return module
