"""A real shell and CPython. Each command gets a new jail, so between commands a sandbox is only data."""

import contextlib
import functools
import os
import selectors
import sys
import time
from dataclasses import replace

import psutil

from ninefold.core.errors import first_line
from ninefold.envs.sandboxes import archive
from ninefold.envs.sandboxes.base import ExecResult, Limit, Sandbox, SandboxError, SandboxLimits
from ninefold.envs.sandboxes.jail import Jailed, jailed

_SECONDS_BETWEEN_LOOKS = 0.05
_SPARE_PROCESSES = 4
# The workspace comes in on standard input and leaves on standard output, after a byte that says the jail came up.
_SCRIPT = f"""tar -xf - --no-same-owner 2>/dev/null; echo
prlimit --nproc="$2" bash -c "$1" </dev/null >&2
status=$?; kill -9 -1 2>/dev/null; {archive.PACK}; exit $status"""


class Bubblewrap(Sandbox):
    def _run(self, command: str, seconds: float) -> tuple[ExecResult, bytes]:
        limits = self.limits
        # The script must be able to start tar, however many processes the command has left.
        roomier = replace(limits, processes=limits.processes + _SPARE_PROCESSES)
        words = ["sh", "-c", _SCRIPT, "sh", command, str(limits.processes)]
        try:
            with open(os.memfd_create("workspace"), "w+b") as given:
                given.write(self._archive)
                given.seek(0)
                with jailed(words, roomier, given.fileno()) as jail:
                    workspace, output, limit = _watch(jail, limits, seconds)
                    status = 1 if limit else jail.pipes.wait()
        except OSError as error:
            raise SandboxError(f"bwrap: {error.strerror}") from error
        text = output[: limits.output_bytes].decode(errors="replace")
        if not (workspace or limit):
            raise SandboxError(text)
        return ExecResult(text, status, limit), bytes(workspace[1:])

    def _probe(self) -> None:
        Bubblewrap(SandboxLimits())._run("true", SandboxLimits.seconds)


def _watch(jail: Jailed, limits: SandboxLimits, seconds: float) -> tuple[bytearray, bytearray, Limit | None]:
    """Read both pipes to their ends, or until a limit is broken."""
    workspace, output, limit = bytearray(), bytearray(), None
    start = looked = time.monotonic()
    with selectors.DefaultSelector() as pipes:
        for pipe, received in ((jail.pipes.stdout, workspace), (jail.pipes.stderr, output)):
            assert pipe
            pipes.register(pipe, selectors.EVENT_READ, received)
        while pipes.get_map() and not limit:
            for key, _ in pipes.select(_SECONDS_BETWEEN_LOOKS):
                key.data.extend(chunk := os.read(key.fd, 1 << 20))
                if not chunk:
                    pipes.unregister(key.fileobj)
            now, resident = time.monotonic(), 0
            if now - looked > _SECONDS_BETWEEN_LOOKS:
                looked, resident = now, _resident(jail.pid)
            broken: dict[Limit, bool] = {
                "time": now - start > seconds,
                "memory": resident > limits.memory_bytes,
                "disk": len(workspace) > limits.disk_bytes,
                "output": len(output) > limits.output_bytes,
            }
            limit = next((name for name in broken if broken[name]), None)
    return workspace, output, limit


def _resident(pid: int) -> int:
    """The kernel limits each process's memory alone. This is their sum."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
    return total


def missing() -> str | None:
    """Why bubblewrap does not work, if it does not. Only success is remembered, since a failure may pass."""
    problem = _problem() and _try_python()
    return problem and (
        f"sandbox: this task needs bubblewrap 0.8 or later, on Linux with user namespaces allowed ({problem}). "
        "Install it with `apt install bubblewrap`, or from conda-forge"
    )


def _try_python() -> str | None:
    if sys.platform != "linux":
        return f"this is {sys.platform}"
    try:
        result = Bubblewrap(SandboxLimits(seconds=60)).exec("python -c pass")
    except SandboxError as error:
        return first_line(error)
    return f"Python does not start in it: {result.output.strip()}" if result.status else None


_problem = functools.cache(_try_python)
