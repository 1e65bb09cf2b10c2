"""Finding what this machine has, choosing the device and the compute dtype, and tuning memory and shapes for a CPU."""

import ctypes
import os
import platform
from typing import NamedTuple

import torch

from ninefold.core.errors import InputError
from ninefold.core.machine import host_bytes

PRECISIONS = {"bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}
# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4


class Hardware(NamedTuple):
    """What one process sees of its machine."""

    gpus: tuple[str, ...]
    """Each GPU's UUID."""
    gpu_bytes: int | None
    """The smallest GPU's memory."""
    host_bytes: int
    fast_bf16: frozenset[str]
    """The kinds of device that have instructions for bf16 matmuls."""


def probe(with_gpus: bool) -> Hardware:
    """Look at this machine. It makes no CUDA context, and so takes none of a GPU's memory."""
    count = torch.cuda.device_count() if with_gpus and torch.cuda.is_available() else 0
    gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
    devices = ("cpu", "cuda") if gpus else ("cpu",)
    return Hardware(
        gpus=tuple(str(gpu.uuid) for gpu in gpus),
        gpu_bytes=min((gpu.total_memory for gpu in gpus), default=None),
        host_bytes=host_bytes(),
        fast_bf16=frozenset(filter(has_fast_bf16, devices)),
    )


def visible_gpus() -> list[str]:
    """Return this process's GPUs, as CUDA_VISIBLE_DEVICES names them."""
    count = torch.cuda.device_count()
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]


def choose_device(name: str) -> str:
    """Resolve the `device` setting to cuda or cpu."""
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("device: cuda was asked for, but PyTorch sees no GPU")
    return "cuda" if name != "cpu" and torch.cuda.is_available() else "cpu"


def choose_precision(name: str, device: str) -> str:
    """Resolve the `precision` setting to a key of `PRECISIONS`."""
    if name != "auto":
        return name
    return "bf16" if has_fast_bf16(device) else "fp32"


def has_fast_bf16(device: str) -> bool:
    """Whether the device has instructions for bf16 matmuls."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def keep_freed_memory() -> None:
    """Stop glibc from handing each activation back to the kernel, only to fault its pages in again a moment later."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def map_large_tensors() -> None:
    """Have glibc map each large tensor apart, so that freeing it returns its memory.

    In the heap, each layer that FSDP gathers leaves holes that the next layer's aligned buffers do not fit.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 256 * 1024)


def return_freed_memory() -> None:
    """Hand freed memory back to the system. This is for between stages, whose tensors would not fit the holes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def next_power_of_two(count: int) -> int:
    """Return the least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


def needs_padding(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether each new shape of a matmul has a cost, as in bf16 on a CPU, where it compiles a kernel."""
    return device.type != "cpu" or dtype == torch.bfloat16


def pad_rows(matrix: torch.Tensor) -> torch.Tensor:
    """Add rows of zeros up to `padded_size`, if the matrix's device and dtype need them."""
    if not needs_padding(matrix.device, matrix.dtype):
        return matrix
    return torch.nn.functional.pad(matrix, (0, 0, 0, padded_size(len(matrix)) - len(matrix)))


def padded_size(count: int) -> int:
    """Round `count` up by at most a sixteenth, so that matmuls have few shapes."""
    step = max(8, 1 << max(count.bit_length() - 5, 0))
    return -(-count // step) * step
