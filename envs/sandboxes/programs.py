"""Running an outside agent in a jail for a whole episode, with no network but its gateway."""

import contextlib
import json
import os
import selectors
import signal
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources

from ninefold.envs.outside_agent import Gateway
from ninefold.envs.sandboxes import archive
from ninefold.envs.sandboxes.base import ExecResult, Limit, SandboxError, SandboxLimits
from ninefold.envs.sandboxes.jail import Jail, jailed

PORT = 47800
"""The gateway's, on the jail's own loopback. It is always the same, so that no prompt depends on it."""
_START_SECONDS = 120.0
_STOP_SECONDS = 20.0
_POLL_SECONDS = 0.05
_SECONDS_BETWEEN_MEMORY_CHECKS = 0.5
_KEPT_OUTPUT_BYTES = 1 << 14
# The workspace comes in on standard input and leaves on standard output. SIGTERM ends the wait, and so the agent.
_SCRIPT = f"""trap : TERM; tar -xf - --no-same-owner 2>/dev/null
python -I -S -c "$@" </dev/null >&2 & wait $!
status=$?; trap '' TERM; kill -9 -1 2>/dev/null; {archive.PACK_COMMAND}; exit $status"""


@dataclass(frozen=True)
class Launch:
    """How to start an outside agent, and what it may use."""

    argv: Sequence[str]
    env: Mapping[str, str]
    files: Mapping[str, str]
    """Texts to write first, by their paths in the jail."""
    mounts: Sequence[str]
    limits: SandboxLimits
    """`disk_bytes` is for the whole jail, of which the workspace is a part."""


def run_program(launch: Launch, gateway: Gateway, workspace: bytes, workspace_bytes: int) -> tuple[ExecResult, bytes]:
    """Run an agent until it exits, breaks a limit or the episode is over. Return the result and the workspace.

    The result has only the end of its output. Raises SandboxError if the jail does not start, and never after that.
    """
    settings = {"argv": list(launch.argv), "env": dict(launch.env), "files": dict(launch.files), "port": PORT}
    launcher = resources.files(__package__).joinpath("launcher.py").read_text()
    with contextlib.ExitStack() as stack:
        try:
            stdin = stack.enter_context(_in_memory(workspace))
            settings_fd = stack.enter_context(_in_memory(json.dumps(settings).encode()))
            ours, theirs = map(stack.enter_context, socket.socketpair())
            inherited = [settings_fd, theirs.fileno()]
            argv = ["sh", "-c", _SCRIPT, "sh", launcher, *map(str, inherited)]
            jail = stack.enter_context(jailed(argv, launch.limits, stdin, inherited, mounts=launch.mounts))
            theirs.close()
            ours.settimeout(_START_SECONDS)
            _, received, _, _ = socket.recv_fds(ours, 1, 1)
        except OSError as error:
            raise SandboxError(f"bwrap: {error}") from error
        if not received:
            assert jail.process.stderr
            raise SandboxError(jail.process.stderr.read().decode(errors="replace"))
        gateway.serve(socket.socket(fileno=received[0]))
        return _watch(jail, gateway, launch.limits, workspace_bytes)


@contextlib.contextmanager
def _in_memory(content: bytes) -> Iterator[int]:
    """Yield the descriptor of a file that holds `content`."""
    with open(os.memfd_create("input"), "w+b") as file:
        file.write(content)
        file.seek(0)
        yield file.fileno()


def _watch(jail: Jail, gateway: Gateway, limits: SandboxLimits, workspace_bytes: int) -> tuple[ExecResult, bytes]:
    """Read the jail's output, and at the end its workspace, while holding it to its limits."""
    workspace = bytearray()
    output = bytearray()
    printed = 0
    memory = 0
    memory_checked_at = time.monotonic()
    stopped_at: float | None = None
    limit: Limit | None = None
    with selectors.DefaultSelector() as pipes:
        for pipe, received in ((jail.process.stdout, workspace), (jail.process.stderr, output)):
            assert pipe
            pipes.register(pipe, selectors.EVENT_READ, received)
        while pipes.get_map() and not limit:
            for key, _ in pipes.select(_POLL_SECONDS):
                chunk = os.read(key.fd, 1 << 20)
                key.data.extend(chunk)
                if key.data is output:
                    printed += len(chunk)
                    del output[:-_KEPT_OUTPUT_BYTES]
                if not chunk:
                    pipes.unregister(key.fileobj)

            now = time.monotonic()
            if now - memory_checked_at > _SECONDS_BETWEEN_MEMORY_CHECKS:
                memory_checked_at = now
                memory = jail.resident_bytes()
            if gateway.over.is_set() and stopped_at is None:
                stopped_at = now
                jail.signal(signal.SIGTERM)

            if gateway.own_seconds() > limits.seconds or (stopped_at and now - stopped_at > _STOP_SECONDS):
                limit = "time"
            elif memory > limits.memory_bytes:
                limit = "memory"
            elif len(workspace) > workspace_bytes:
                limit = "disk"
            elif printed > limits.output_bytes:
                limit = "output"
    status = 1 if limit else jail.process.wait()
    return ExecResult(output.decode(errors="replace"), status, limit), bytes(workspace)
