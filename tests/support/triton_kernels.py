"""Running Triton kernels on a CPU, and compiling them for an H100, in this process and with no environment variable.

Within either block, call the function that launches the kernel, on CPU tensors. Or enter `TritonForTwins` too, and
call the model's own code on the pretend or the meta device.
"""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ninefold.rl.models.kernels.gpu import ops

_H100_SHARED_MEMORY = 227 * 1024


class TritonForTwins(TorchDispatchMode):
    """Within this, each of our ops calls its launcher, as on cuda. Enter it before the pretend device."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        run = ops.launcher(op.overloadpacket.__name__) if op.namespace == "ninefold" else op
        return run(*args, **kwargs or {})


@contextlib.contextmanager
def interpreted():
    """Within this, kernels run in Triton's interpreter. Each program of the grid takes milliseconds."""
    triton = pytest.importorskip("triton")
    from triton.runtime import interpreter

    def run(kernel, *args, **kwargs):
        # Triton's library functions, such as `tl.sum`, see the language through another module than a kernel does.
        library = interpreter._patch_lang(triton.language.sum.fn)
        try:
            with np.errstate(all="ignore"):
                interpreter.InterpretedFunction(kernel.fn).run(*args, **kwargs)
        finally:
            library.restore()

    def call(function, *args, **kwargs):
        return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)

    patch_tensor = interpreter._patch_lang_tensor

    def patch_index(tensor, scope):
        # A loop's bound is an array of one item, which NumPy no longer takes for an integer.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    with (
        mock.patch.object(interpreter, "_patch_lang_tensor", patch_index),
        mock.patch.multiple(triton.JITFunction, run=run, __call__=call),
        mock.patch.multiple(interpreter.InterpreterBuilder, **_faithful_arithmetic(triton.language, interpreter)),
    ):
        yield


@contextlib.contextmanager
def compiled_for_h100():
    """Within this, a launch compiles its kernel for sm_90a, and runs nothing. Gives the list of compiled kernels.

    Meta tensors do as arguments, so real sizes cost nothing.
    """
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    target = GPUTarget("cuda", 90, 32)
    backend = make_backend(target)
    kernels = []

    def run(kernel, *args, grid, warmup, **kwargs):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
        compiled = triton.compile(ASTSource(kernel, *source), target, vars(options))
        assert ".target sm_90a" in compiled.asm["ptx"]
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= _H100_SHARED_MEMORY
        kernels.append(compiled)

    with mock.patch.object(triton.JITFunction, "run", run):
        yield kernels
    assert kernels, "no kernel was launched"


def _faithful_arithmetic(tl, interpreter):
    """The interpreter truncates to bf16, multiplies bf16 matrices as integers, and rounds twice in an FMA."""
    builder = interpreter.InterpreterBuilder
    handle = interpreter.TensorHandle
    plain_cast = builder.cast_impl
    plain_dot = builder.create_dot

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast(self, x, dtype):
        if dtype.scalar != tl.bfloat16:
            return plain_cast(self, widened(x), dtype)
        rounded = torch.from_numpy(np.array(widened(x).data, np.float32)).bfloat16()
        return handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def dot(self, a, b, *rest):
        return plain_dot(self, widened(a), widened(b), *rest)

    def fma(self, x, y, z):
        return handle((x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)

    return {"cast_impl": cast, "create_dot": dot, "create_fma": fma}
