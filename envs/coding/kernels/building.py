"""Compiling a kernel, in a sandbox, into a program that `timing.py` can drive."""

import functools
import re
from importlib import resources

from ninefold.envs.coding.kernels.operators import file_name
from ninefold.envs.sandboxes.base import SandboxLimits
from ninefold.envs.sandboxes.shells import LOCAL_SHELLS

COMPILERS = {"cpu": "cc -O3 -march=native -ffast-math -fopenmp-simd", "cuda": "nvcc -O3 -arch=native"}
LIMITS = SandboxLimits(seconds=60, disk_bytes=128 << 20)
_MATH_FUNCTIONS = (
    "exp exp2 exp10 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh erf erfc sqrt cbrt hypot pow fma fmod "
    "fmax fmin fabs copysign floor ceil trunc round lround rint lrint nearbyint ldexp frexp scalbn"
).split()
_ALLOWED_SYMBOL = re.compile(
    # Maths functions, with their vectorised and fp32 forms.
    rf"(_ZGV\w+_)?({'|'.join(_MATH_FUNCTIONS)})f?"
    r"|mem(cpy|set|move|cmp)|(c|m|re|aligned_)alloc|posix_memalign|free"
    # What compilers call by themselves.
    r"|_GLOBAL_OFFSET_TABLE_|__mem\w+_chk|__stack_chk_fail"
    r"|__cuda\w+|cudaLaunchKernel|atexit|__cxa_guard_\w+|__gxx_personality_v0|_Unwind_Resume"
)


class KernelRejected(Exception):
    """The kernel scores 0. The message says why."""


class KernelCrashed(KernelRejected):
    """A program crashed or hung. It may be the kernel, or the sandbox that it runs in."""


@functools.lru_cache(maxsize=64)
def build(source: str, device: str) -> bytes:
    """Link a kernel with `runner.c`, and return the executable.

    Raises KernelRejected if it does not compile, or calls anything but maths and memory functions.
    """
    kernel_file = file_name(device)
    runner_file = kernel_file.replace("kernel", "runner")
    compiler = COMPILERS[device]
    files = {kernel_file: source, runner_file: resources.files(__package__).joinpath("runner.c").read_text()}
    commands = [
        f"{compiler} -c {kernel_file}",
        "nm -uj kernel.o >calls",
        f"{compiler} {runner_file} kernel.o -lm -o runner",
    ]
    result, built = LOCAL_SHELLS.run(" && ".join(commands), LIMITS, files)
    if result.status or result.limit or "calls" not in built or "runner" not in built:
        raise KernelRejected(f"it does not compile: {result.output[:1000]}")
    for symbol in built["calls"].decode(errors="replace").split():
        if not _ALLOWED_SYMBOL.fullmatch(symbol):
            raise KernelRejected(f"it calls {symbol}, and may call only maths and memory functions")
    return built["runner"]
