"""Checking and timing kernels from outside. The clock, the inputs' source and the reference are out of their reach."""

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

from ninefold.envs.coding.kernels.building import Rejected, Stopped
from ninefold.envs.sandboxes.base import SandboxLimits
from ninefold.envs.sandboxes.jail import Jailed, jailed

_UPLOAD, _RUN, _DOWNLOAD = range(3)
_SECONDS = 10.0
_TIMED_CALLS = 6
_SLACK = 4096
_CHECKS = ((3, 7, 1.0), (5, 37, 4.0), (64, 1000, 0.05))
"""Rows, columns and the inputs' scale, for calls that are not timed."""
_ONE_AT_A_TIME = threading.Lock()


def measure(
    programs: Sequence[bytes], reference: Callable[..., Tensor], shape: Sequence[int], device: str
) -> list[float]:
    """The best time of each program. Every call of the first is checked, the timed ones too, and has new inputs."""
    random = torch.Generator().manual_seed(secrets.randbits(63))
    best = [float("inf")] * len(programs)
    with _ONE_AT_A_TIME, contextlib.ExitStack() as stack:
        runners = [stack.enter_context(_started(program, shape[0] * shape[1], device)) for program in programs]
        for call, (rows, cols, scale) in enumerate([*_CHECKS, *[(shape[0], shape[1], 1.0)] * _TIMED_CALLS]):
            inputs, timed = scale * torch.randn(2, rows, cols, generator=random), call >= len(_CHECKS)
            # Each address serves two calls, so a cache by address returns something stale.
            offset = call // 2 * 16 % _SLACK
            for index, runner in enumerate(runners if timed else runners[:1]):
                seconds, after, out = runner.call(inputs, offset)
                best[index] = min(best[index], seconds) if timed else best[index]
                if index == 0:
                    _check(inputs, after, out, reference)
    return best


def _check(inputs: Tensor, after: Tensor, out: Tensor, reference: Callable[..., Tensor]) -> None:
    """fp32 is well within this distance of fp64, and 16-bit arithmetic is not."""
    if not torch.equal(inputs, after):
        raise Rejected("it changed its inputs")
    right = reference(*inputs.double())
    if not torch.allclose(out.double(), right, rtol=1e-4, atol=1e-5 * float(right.abs().mean()) + 1e-12):
        error = float((out - right).abs().max())
        raise Rejected(f"it is wrong by up to {error:.2g} on {out.shape[0]} rows of {out.shape[1]}")


class _Runner:
    """Stopped except while the clock runs, so it can neither start early nor finish late."""

    def __init__(self, jail: Jailed, memory: Tensor, device: str) -> None:
        self._jail, self._memory, self._device = jail, memory, device
        self._await()

    def call(self, inputs: Tensor, offset: int) -> tuple[float, Tensor, Tensor]:
        """The seconds, the inputs afterwards, and the output."""
        size = inputs[0].numel()
        arrays = self._memory[offset : offset + 3 * size].view(3, *inputs.shape[1:])
        arrays[:2], arrays[2] = inputs, torch.nan
        arguments = (offset, offset + size, offset + 2 * size, *inputs.shape[1:])
        steps = (_UPLOAD, _RUN, _DOWNLOAD) if self._device == "cuda" else (_RUN,)
        seconds = {step: self._ask(step, *arguments) for step in steps}
        return seconds[_RUN], arrays[:2], arrays[2]

    def _ask(self, *request: int) -> float:
        assert self._jail.pipes.stdin
        with contextlib.suppress(BrokenPipeError):
            self._jail.pipes.stdin.write(struct.pack("6l", *request))
        start = time.perf_counter()
        self._jail.signal(signal.SIGCONT)
        self._await()
        return time.perf_counter() - start

    def _await(self) -> None:
        replies, poll = self._jail.pipes.stdout, select.poll()
        assert replies
        poll.register(replies, select.POLLIN)
        if not poll.poll(1000 * _SECONDS):
            raise Stopped(f"a call took over {_SECONDS:g} seconds")
        if not replies.read(1):
            raise Stopped("it crashed")
        self._jail.signal(signal.SIGSTOP)


@contextlib.contextmanager
def _started(program: bytes, elements: int, device: str) -> Iterator[_Runner]:
    size = 4 * (3 * max(elements, *(rows * cols for rows, cols, _ in _CHECKS)) + _SLACK)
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
        words = ["prlimit", "--sigpending=0", f"/proc/self/fd/{code.fileno()}", str(arrays.fileno()), str(size)]
        with jailed(words, limits, keep=[code.fileno(), arrays.fileno()], gpu=device == "cuda") as jail:
            yield _Runner(jail, memory, device)
