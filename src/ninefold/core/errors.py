"""The errors that a user is meant to see."""

import contextlib
import re
import traceback
from collections.abc import Iterator

# As PyTorch's allocator, the CUDA runtime, NCCL, Triton, cuBLAS and cuDNN say it. Only the first has its own class.
_OUT_OF_GPU_MEMORY = re.compile(
    r"(?i)\bcuda\b[^\n]{0,20}out of memory'?(\. Tried to allocate [\d.]+ \w+)?|CU(BLAS|DNN)_STATUS_ALLOC_FAILED"
)


class InputError(Exception):
    """Bad configuration or data. The message names the key, or the file and row."""


class RunError(Exception):
    """The run cannot continue until something outside it is fixed. What it has saved is intact."""


class ServiceLost(Exception):
    """A service that an episode needs is down, through no fault of the policy's.

    The call is tried again. If the service stays down, the episode is left out rather than scored.
    """


def gpu_memory_error(who: str, text: str) -> RunError | None:
    """If the text of a traceback says that a GPU's memory ran out, return the error to stop the run with.

    It names the keys of learner and engines alike, since the process that fails may not be the one that took too much.
    """
    found = list(_OUT_OF_GPU_MEMORY.finditer(text))
    if not found:
        return None
    return RunError(
        f"{who} ran out of GPU memory ({found[-1][0]}). For the learner, lower micro_batch_tokens, set "
        "learner.recompute=true or raise learner.ranks. For the engines, lower rollout.cache_megabytes. "
        "placement.mode=separate keeps the two apart"
    )


@contextlib.contextmanager
def gpu_memory_errors() -> Iterator[None]:
    """Inside the block, turn this process's running out of GPU memory into a RunError."""
    try:
        yield
    except RuntimeError as error:
        out_of_memory = gpu_memory_error("the driver", "".join(traceback.format_exception(error)))
        if out_of_memory:
            raise out_of_memory from error
        raise


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or the name of its type if it has none."""
    for line in str(error).splitlines():
        if line.strip():
            return line.strip()
    return type(error).__name__
