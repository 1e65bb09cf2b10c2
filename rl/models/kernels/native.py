"""Building and calling the C++ kernels. They need only a compiler, and without one everything runs in PyTorch."""

import ctypes
import functools
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ninefold.core.errors import first_line

_log = logging.getLogger(__name__)
_FOLDER = Path(__file__).parent
_ELEMENTS = {torch.float32: "float", torch.bfloat16: "bf16"}
_NUMBERS = {int: ctypes.c_int64, bool: ctypes.c_int64, float: ctypes.c_float}
_FLAGS = ["-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-fPIC", "-Wno-psabi"]


def covers(tensor: Tensor, multiple: int = 16) -> bool:
    """Whether there are kernels for this tensor's device, type and last axis. The widest vector has 16 lanes."""
    return tensor.is_cpu and tensor.shape[-1] % multiple == 0 and library(tensor.dtype) is not None


def call(name: str, first: Tensor, *rest: Tensor | int | float) -> None:
    """Run the kernel for `first`'s type. A tensor goes as a bare pointer, so its size is the caller's to get right."""
    kernel = getattr(library(first.dtype), name)
    arguments: list[Any] = [first, *rest, torch.get_num_threads()]
    if kernel.argtypes is None:
        kernel.argtypes = [_NUMBERS.get(type(argument), ctypes.c_void_p) for argument in arguments]
    for index, argument in enumerate(arguments):
        if type(argument) not in _NUMBERS:
            assert argument.is_contiguous()
            arguments[index] = argument.data_ptr()
    kernel(*arguments)


class Function(torch.autograd.Function):
    """An autograd function around a kernel. In decoding, `apply` would cost more than most kernels do."""

    @classmethod
    def run(cls, *arguments: Any) -> Any:
        """Call `apply`, or with gradients off `forward` alone."""
        return cls.apply(*arguments) if torch.is_grad_enabled() else cls.forward(FunctionCtx(), *arguments)


@functools.cache
def library(dtype: torch.dtype) -> ctypes.CDLL | None:
    """Return the kernels for a dtype, compiled at the first call, or None if there are none."""
    if dtype not in _ELEMENTS:
        return None
    try:
        return _build([*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS, f"-DELEMENT={_ELEMENTS[dtype]}"])
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        reason = (getattr(error, "stderr", None) or first_line(error)).splitlines()[0]
        _log.warning("Could not compile the CPU kernels, so slower PyTorch code runs in their place: %s", reason)
        return None


def _build(compiler: list[str]) -> ctypes.CDLL:
    def run(*words: str | Path) -> str:
        return subprocess.run([*compiler, *words], check=True, capture_output=True, text=True).stdout

    sources = sorted(_FOLDER.glob("*.cpp"))
    # The macros name the compiler's version and this CPU's instructions, so machines can share a home folder.
    facts = [*compiler, run("-E", "-dM", "-xc++", os.devnull), *map(Path.read_text, [*sources, _FOLDER / "simd.h"])]
    path = _cache_folder() / f"kernels-{hashlib.sha256(''.join(facts).encode()).hexdigest()[:16]}.so"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            run("-shared", *sources, "-o", Path(scratch, path.name))
            Path(scratch, path.name).replace(path)
    return ctypes.CDLL(str(path))


def _cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ninefold")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
