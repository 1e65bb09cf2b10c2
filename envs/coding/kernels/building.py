"""Compiling a kernel, in a sandbox, into a program that the judge can drive."""

import functools
import re
from importlib import resources

from ninefold.envs.coding.kernels.operators import file_name
from ninefold.envs.sandboxes.base import SandboxLimits
from ninefold.envs.sandboxes.shells import LOCAL

COMPILERS = {"cpu": "cc -O3 -march=native -ffast-math -fopenmp-simd", "cuda": "nvcc -O3 -arch=native"}
LIMITS = SandboxLimits(seconds=60, disk_bytes=128 << 20)
_MATHS = "exp exp2 exp10 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh erf erfc sqrt cbrt hypot pow fma fmod "
_MATHS += "fmax fmin fabs copysign floor ceil trunc round lround rint lrint nearbyint ldexp frexp scalbn"
_ALLOWED = re.compile(
    rf"(_ZGV\w+_)?({'|'.join(_MATHS.split())})f?|mem(cpy|set|move|cmp)|(c|m|re|aligned_)alloc|posix_memalign|free"
    # What compilers call by themselves.
    r"|_GLOBAL_OFFSET_TABLE_|__mem\w+_chk|__stack_chk_fail"
    r"|__cuda\w+|cudaLaunchKernel|atexit|__cxa_guard_\w+|__gxx_personality_v0|_Unwind_Resume"
)


class Rejected(Exception):
    """The kernel scores 0. The message says why."""


class Stopped(Rejected):
    """A program crashed or hung. It may be the kernel, or the sandbox that it runs in."""


@functools.lru_cache(maxsize=64)
def build(source: str, device: str) -> bytes:
    own, compiler = file_name(device), COMPILERS[device]
    runner = own.replace("kernel", "runner")
    files = {own: source, runner: resources.files(__package__).joinpath("runner.c").read_text()}
    command = f"{compiler} -c {own} && nm -uj kernel.o >calls && {compiler} {runner} kernel.o -lm -o runner"
    result, built = LOCAL.run(command, LIMITS, files)
    if result.status or result.limit or not {"calls", "runner"} <= built.keys():
        raise Rejected(f"it does not compile: {result.output[:1000]}")
    if banned := [name for name in built["calls"].decode(errors="replace").split() if not _ALLOWED.fullmatch(name)]:
        raise Rejected(f"it calls {banned[0]}, and may call only maths and memory functions")
    return built["runner"]
