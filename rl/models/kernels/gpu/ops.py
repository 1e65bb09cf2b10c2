"""Making a Triton kernel into a PyTorch custom op, which also runs on a CPU and traces on the meta device."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import CustomOpDef

_DTYPES = (torch.float32, torch.bfloat16)
_MODULES: dict[str, str] = {}
"""For each op, the module that has its kernel."""


def covers(tensor: Tensor) -> bool:
    """Whether a tensor takes the GPU path, in a type that the kernels have. They compute in fp32."""
    return not tensor.is_cpu and tensor.dtype in _DTYPES


def launcher(name: str) -> Callable[..., Any]:
    """Return the function that launches an op's Triton kernel."""
    return getattr(importlib.import_module(f"{__package__}.{_MODULES[name]}"), name)


def triton_op(
    module: str, name: str, fake: Callable[..., Any], mutates: Sequence[str] = ()
) -> Callable[[Callable[..., Any]], CustomOpDef]:
    """Return a decorator that turns a PyTorch function, the twin, into the op `ninefold::name`.

    On cuda the op calls the function `name` in this folder's `module`, which should launch one kernel. On a CPU it
    calls the twin, and on the meta device `fake`, which returns empty outputs. All three take the same arguments.
    """
    _MODULES[name] = module

    def launch(*args: Any, **kwargs: Any) -> Any:
        # Triton launches on the current device, whichever holds the tensors.
        with torch.cuda.device(args[0].device):
            return launcher(name)(*args, **kwargs)

    def define(twin: Callable[..., Any]) -> CustomOpDef:
        op = torch.library.custom_op(f"ninefold::{name}", twin, mutates_args=mutates, device_types="cpu")
        op.register_kernel("cuda", launch)
        op.register_fake(fake)
        return op

    return define
