"""The sandbox back end with a real shell and CPython on this machine."""

import functools
import os
import selectors
import sys
import time
from dataclasses import replace

from ninefold.core.errors import first_line
from ninefold.envs.outside_agent import Gateway
from ninefold.envs.sandboxes import archive
from ninefold.envs.sandboxes.base import ExecResult, Limit, Sandbox, SandboxError, SandboxLimits
from ninefold.envs.sandboxes.jail import Jail, jailed
from ninefold.envs.sandboxes.programs import Launch, run_program

_POLL_SECONDS = 0.05
_SPARE_PROCESSES = 4
# The workspace comes in on standard input and leaves on standard output, after a byte that says the jail came up.
_SCRIPT = f"""tar -xf - --no-same-owner 2>/dev/null; echo
prlimit --nproc="$2" bash -c "$1" </dev/null >&2
status=$?; kill -9 -1 2>/dev/null; {archive.PACK_COMMAND}; exit $status"""


class BubblewrapSandbox(Sandbox):
    """Runs each command in a new bubblewrap jail, so between commands the sandbox is only data."""

    def run_program(self, launch: Launch, gateway: Gateway) -> ExecResult:
        """Run an outside agent in one jail for a whole episode. Raises SandboxError only if it cannot start."""
        return self._keep(*run_program(launch, gateway, self._archive, self.limits.disk_bytes))

    def _run(self, command: str, seconds: float) -> tuple[ExecResult, bytes]:
        limits = self.limits
        # The script must be able to start tar, however many processes the command has left.
        jail_limits = replace(limits, processes=limits.processes + _SPARE_PROCESSES)
        argv = ["sh", "-c", _SCRIPT, "sh", command, str(limits.processes)]
        try:
            with open(os.memfd_create("workspace"), "w+b") as stdin:
                stdin.write(self._archive)
                stdin.seek(0)
                with jailed(argv, jail_limits, stdin.fileno()) as jail:
                    workspace, output, limit = _read_until_limit(jail, limits, seconds)
                    status = 1 if limit else jail.process.wait()
        except OSError as error:
            raise SandboxError(f"bwrap: {error.strerror}") from error
        text = output[: limits.output_bytes].decode(errors="replace")
        if not workspace and not limit:
            # The script's first byte never came, so the jail did not start.
            raise SandboxError(text)
        return ExecResult(text, status, limit), bytes(workspace[1:])

    def _probe(self) -> None:
        BubblewrapSandbox(SandboxLimits())._run("true", SandboxLimits.seconds)


def _read_until_limit(jail: Jail, limits: SandboxLimits, seconds: float) -> tuple[bytearray, bytearray, Limit | None]:
    """Read the workspace and the output from the jail's two pipes, to their ends or until a limit is broken."""
    workspace = bytearray()
    output = bytearray()
    limit: Limit | None = None
    start = time.monotonic()
    memory_checked_at = start
    with selectors.DefaultSelector() as pipes:
        for pipe, received in ((jail.process.stdout, workspace), (jail.process.stderr, output)):
            assert pipe
            pipes.register(pipe, selectors.EVENT_READ, received)
        while pipes.get_map() and not limit:
            for key, _ in pipes.select(_POLL_SECONDS):
                chunk = os.read(key.fd, 1 << 20)
                key.data.extend(chunk)
                if not chunk:
                    pipes.unregister(key.fileobj)

            now = time.monotonic()
            memory = 0
            if now - memory_checked_at > _POLL_SECONDS:
                memory_checked_at = now
                memory = jail.resident_bytes()

            if now - start > seconds:
                limit = "time"
            elif memory > limits.memory_bytes:
                limit = "memory"
            elif len(workspace) > limits.disk_bytes:
                limit = "disk"
            elif len(output) > limits.output_bytes:
                limit = "output"
    return workspace, output, limit


def missing() -> str | None:
    """Return why bubblewrap does not work here, or None if it does."""
    if not _problem():
        return None
    # Only a cached success is trusted, since a failure may pass.
    problem = _try_python()
    if not problem:
        return None
    return (
        f"sandbox: this task needs bubblewrap 0.8 or later, on Linux with user namespaces allowed ({problem}). "
        "Install it with `apt install bubblewrap`, or from conda-forge"
    )


def _try_python() -> str | None:
    """Start Python in a jail. Returns what went wrong, or None."""
    if sys.platform != "linux":
        return f"this is {sys.platform}"
    try:
        result = BubblewrapSandbox(SandboxLimits(seconds=60)).exec("python -c pass")
    except SandboxError as error:
        return first_line(error)
    return f"Python does not start in it: {result.output.strip()}" if result.status else None


_problem = functools.cache(_try_python)
