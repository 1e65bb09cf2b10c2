"""Checking and timing kernels from outside their jail, where they cannot reach the clock, the seed or the reference."""

import contextlib
import fcntl
import mmap
import os
import secrets
import select
import signal
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ninefold.envs.coding.kernels.building import KernelCrashed, KernelRejected
from ninefold.envs.sandboxes.base import SandboxLimits
from ninefold.envs.sandboxes.jail import Jail, jailed

_UPLOAD, _RUN, _DOWNLOAD = range(3)  # As in runner.c.
_CALL_TIMEOUT_SECONDS = 10.0
_TIMED_CALLS = 6
_MAX_OFFSET = 4096
_UNTIMED_CALLS = ((3, 7, 1.0), (5, 37, 4.0), (64, 1000, 0.05))
"""Rows, columns and the inputs' scale, for the calls that only check a kernel."""
_ONE_AT_A_TIME = threading.Lock()


def measure(
    programs: Sequence[bytes], reference: Callable[..., Tensor], shape: Sequence[int], device: str
) -> list[float]:
    """Return each program's best time in seconds. Raises KernelRejected if the first program is wrong.

    Every call of the first is checked, the timed ones too, and has new inputs.
    """
    generator = torch.Generator().manual_seed(secrets.randbits(63))
    best = [float("inf")] * len(programs)
    timed_calls = [(shape[0], shape[1], 1.0)] * _TIMED_CALLS
    with _ONE_AT_A_TIME, contextlib.ExitStack() as stack:
        runners = [stack.enter_context(_start_runner(program, shape[0] * shape[1], device)) for program in programs]
        for call, (rows, cols, scale) in enumerate([*_UNTIMED_CALLS, *timed_calls]):
            inputs = scale * torch.randn(2, rows, cols, generator=generator)
            is_timed = call >= len(_UNTIMED_CALLS)
            # Each address serves two calls, so a cache by address returns something stale.
            offset = call // 2 * 16 % _MAX_OFFSET
            for index, runner in enumerate(runners if is_timed else runners[:1]):
                seconds, inputs_after, out = runner.call(inputs, offset)
                if is_timed:
                    best[index] = min(best[index], seconds)
                if index == 0:
                    _check(inputs, inputs_after, out, reference)
    return best


def _check(inputs: Tensor, inputs_after: Tensor, out: Tensor, reference: Callable[..., Tensor]) -> None:
    """Reject a call that changed its inputs, or whose output is too far from the reference's in fp64."""
    if not torch.equal(inputs, inputs_after):
        raise KernelRejected("it changed its inputs")
    expected = reference(*inputs.double())
    # fp32 is well within this tolerance, and 16-bit arithmetic is not.
    if not torch.allclose(out.double(), expected, rtol=1e-4, atol=1e-5 * float(expected.abs().mean()) + 1e-12):
        error = float((out - expected).abs().max())
        raise KernelRejected(f"it is wrong by up to {error:.2g} on {out.shape[0]} rows of {out.shape[1]}")


class _Runner:
    """Drives a jailed `runner.c`, which is suspended unless the clock runs, so it cannot start early or finish late."""

    def __init__(self, jail: Jail, memory: Tensor, device: str) -> None:
        self._jail = jail
        self._memory = memory
        self._device = device
        self._wait_and_suspend()

    def call(self, inputs: Tensor, offset: int) -> tuple[float, Tensor, Tensor]:
        """Call the kernel on arrays at `offset` in the shared memory. Returns the seconds, inputs after, and output."""
        size = inputs[0].numel()
        arrays = self._memory[offset : offset + 3 * size].view(3, *inputs.shape[1:])
        arrays[:2] = inputs
        arrays[2] = torch.nan
        arguments = (offset, offset + size, offset + 2 * size, *inputs.shape[1:])
        steps = (_UPLOAD, _RUN, _DOWNLOAD) if self._device == "cuda" else (_RUN,)
        seconds = {step: self._request(step, *arguments) for step in steps}
        return seconds[_RUN], arrays[:2], arrays[2]

    def _request(self, *request: int) -> float:
        """Have the runner do one step, and return the seconds that it took."""
        assert self._jail.process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._jail.process.stdin.write(struct.pack("6l", *request))
        start = time.perf_counter()
        self._jail.signal(signal.SIGCONT)
        self._wait_and_suspend()
        return time.perf_counter() - start

    def _wait_and_suspend(self) -> None:
        replies = self._jail.process.stdout
        assert replies
        poll = select.poll()
        poll.register(replies, select.POLLIN)
        if not poll.poll(1000 * _CALL_TIMEOUT_SECONDS):
            raise KernelCrashed(f"a call took over {_CALL_TIMEOUT_SECONDS:g} seconds")
        if not replies.read(1):
            raise KernelCrashed("it crashed")
        self._jail.signal(signal.SIGSTOP)


@contextlib.contextmanager
def _start_runner(program: bytes, elements: int, device: str) -> Iterator[_Runner]:
    """Start a program in a jail, with shared memory for x, y and out of `elements` floats each."""
    largest = max(elements, *(rows * cols for rows, cols, _ in _UNTIMED_CALLS))
    size = torch.float32.itemsize * (3 * largest + _MAX_OFFSET)
    with (
        open(os.memfd_create("runner"), "wb", 0) as code,
        open(os.memfd_create("arrays", os.MFD_ALLOW_SEALING), "rb+", 0) as arrays,
    ):
        code.write(program)
        arrays.truncate(size)
        # If the kernel could shrink it, our next read would end this process.
        fcntl.fcntl(arrays, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        memory = torch.frombuffer(mmap.mmap(arrays.fileno(), size), dtype=torch.float32)
        # One thread, and no timer that could wake it. CUDA's driver needs threads and address space of its own.
        limits = SandboxLimits(processes=1) if device == "cpu" else SandboxLimits(memory_bytes=1 << 40)
        argv = ["prlimit", "--sigpending=0", f"/proc/self/fd/{code.fileno()}", str(arrays.fileno()), str(size)]
        with jailed(argv, limits, pass_fds=[code.fileno(), arrays.fileno()], gpu=device == "cuda") as jail:
            yield _Runner(jail, memory, device)
