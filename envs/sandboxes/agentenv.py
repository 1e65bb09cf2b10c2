"""The sandbox back end for AgentENV's microVMs, which it reaches through the E2B SDK."""

import base64
import contextlib
import math
import shlex
import time
from collections.abc import Iterator
from typing import Any, Self

import e2b

from ninefold.core.errors import first_line
from ninefold.envs.sandboxes import archive
from ninefold.envs.sandboxes.base import ExecResult, Limit, Sandbox, SandboxError, SandboxLimits
from ninefold.envs.types import Snapshot

_FORK_ATTEMPTS = 3
_EXTRA_REQUEST_SECONDS = 60
_UPLOADED_ARCHIVE = "/app/.ninefold.tar"
_UNPACK = (
    "cd /app && find . -mindepth 1 ! -path ./.ninefold.tar -delete"
    f" && tar -xf {_UPLOADED_ARCHIVE} && rm {_UPLOADED_ARCHIVE}"
)
_TIMEOUT_STATUSES = (124, 137)
"""How `timeout` exits after it has sent SIGTERM, or SIGKILL."""


class AgentEnvSandbox(Sandbox):
    """A sandbox in a microVM. A machine that fails is dropped, and the next command starts one from the last snapshot.

    So pausing, resuming and taking a snapshot never raise: the last command could have made any of them fail.
    """

    def __init__(self, limits: SandboxLimits, url: str, template: str, lifetime: int) -> None:
        """`lifetime` is how many seconds the server keeps a running machine that hears nothing from us."""
        super().__init__(limits)
        self._url = url
        # Both addresses are given, or the SDK would turn to E2B's own service.
        self._api: dict[str, Any] = {"api_url": url, "sandbox_url": url, "debug": False}
        self._template = template
        self._lifetime = lifetime
        self._own_snapshot: str | None = None
        """The latest snapshot that this sandbox made on the server, and so must delete."""
        self._start_snapshot: str | None = None
        """The snapshot that the next machine starts from."""
        self._machine_archive: bytes | None = None
        """The workspace as the machine has it, if that is known."""
        self._machine: e2b.Sandbox | None = self._start(template)

    def pause(self) -> None:
        if self._machine and not self.paused:
            with contextlib.suppress(SandboxError), self._dropped_on_failure():
                self._machine.pause()
        super().pause()

    def resume(self) -> None:
        if self._machine:
            with contextlib.suppress(SandboxError), self._dropped_on_failure():
                self._machine.connect(timeout=self._lifetime)
        super().resume()

    def fork(self) -> Self:
        child = super().fork()
        was_paused = self.paused
        self.resume()
        child._machine = self._fork_machine()
        child._own_snapshot = None
        child._machine_archive = self._machine_archive
        if was_paused:
            self.pause()
        return child

    def snapshot(self) -> Snapshot:
        if self._machine and not self.paused:
            with contextlib.suppress(SandboxError), _as_sandbox_error():
                latest = self._machine.create_snapshot().snapshot_id
                self._delete_own_snapshot()
                self._own_snapshot = latest
                self._start_snapshot = latest
        return super().snapshot() | {"machine": self._start_snapshot}

    def restore(self, snapshot: Snapshot) -> None:
        self._kill()
        self._start_snapshot = snapshot.get("machine")
        super().restore(snapshot)
        # Start at once, since the snapshot on the server goes when the sandbox that made it is closed.
        self._ensure_machine()

    def close(self) -> None:
        self._kill()
        self._delete_own_snapshot()
        super().close()

    def _run(self, command: str, seconds: float) -> tuple[ExecResult, bytes]:
        limits = self.limits
        with self._dropped_on_failure():
            machine = self._ensure_machine()
            machine.set_timeout(self._lifetime + math.ceil(seconds))
            if self._machine_archive is not self._archive:
                machine.files.write(_UPLOADED_ARCHIVE, self._archive, user="root")
                machine.commands.run(_UNPACK, user="root")
            self._machine_archive = None
            start = time.monotonic()
            ended = self._remote_exec(_with_limits(command, limits, seconds), seconds)
            limit: Limit | None = None
            if len(ended.stdout.encode()) > limits.output_bytes:
                limit = "output"
            elif ended.exit_code in _TIMEOUT_STATUSES and time.monotonic() - start >= seconds:
                limit = "time"
            else:
                packed = self._remote_exec(f"({archive.PACK_COMMAND}) | head -c {limits.disk_bytes} | base64 -w0", 0)
                self._machine_archive = base64.b64decode(packed.stdout)
        result = ExecResult(ended.stdout[: limits.output_bytes], ended.exit_code, limit)
        return result, self._machine_archive or b""

    def _probe(self) -> None:
        with contextlib.closing(AgentEnvSandbox(SandboxLimits(), self._url, self._template, self._lifetime)) as fresh:
            fresh._run("true", SandboxLimits.seconds)
        # The server works, so an earlier command may have spoilt the machine that was saved.
        self._start_snapshot = None

    def _remote_exec(self, command: str, seconds: float) -> e2b.CommandResult:
        """Run a command on the machine. The SDK raises on a status other than 0, which here is only a result."""
        try:
            return self._ensure_machine().commands.run(command, user="root", timeout=seconds + _EXTRA_REQUEST_SECONDS)
        except e2b.CommandExitException as ended:
            return ended

    def _ensure_machine(self) -> e2b.Sandbox:
        """Return the machine, after starting one if there is none."""
        if not self._machine and self._start_snapshot:
            # The server may have lost the snapshot. The template will do, as the whole workspace is kept here.
            with contextlib.suppress(SandboxError):
                self._machine = self._start(self._start_snapshot)
        if not self._machine:
            self._machine = self._start(self._template)
        return self._machine

    def _start(self, template: str) -> e2b.Sandbox:
        with _as_sandbox_error():
            return e2b.Sandbox.create(
                template,
                timeout=self._lifetime,
                metadata={"owner": "ninefold"},
                secure=True,
                allow_internet_access=False,
                lifecycle={"on_timeout": "kill"},
                **self._api,
            )

    def _fork_machine(self) -> e2b.Sandbox:
        """Fork the machine, with retries: a request can succeed while the fork that it asked for fails."""
        for _ in range(_FORK_ATTEMPTS):
            with _as_sandbox_error():
                (child,) = self._ensure_machine().fork(timeout=self._lifetime, count=1)
            if not isinstance(child, Exception):
                return child
        raise SandboxError(f"AgentENV: {child}")

    @contextlib.contextmanager
    def _dropped_on_failure(self) -> Iterator[None]:
        try:
            with _as_sandbox_error():
                yield
        except SandboxError:
            self._kill()
            raise

    def _kill(self) -> None:
        if self._machine:
            with contextlib.suppress(SandboxError), _as_sandbox_error():
                self._machine.kill()
        self._machine = None
        self._machine_archive = None

    def _delete_own_snapshot(self) -> None:
        if self._own_snapshot:
            with contextlib.suppress(SandboxError), _as_sandbox_error():
                e2b.Sandbox.delete_snapshot(self._own_snapshot, **self._api)
        self._own_snapshot = None


def _with_limits(command: str, limits: SandboxLimits, seconds: float) -> str:
    """Wrap a command in the limits on memory, file size, output and time. One more byte of output shows a flood."""
    confined = f"prlimit --data={limits.memory_bytes} --fsize={limits.disk_bytes} bash -c {shlex.quote(command)}"
    capped = f"set -o pipefail; {confined} </dev/null 2>&1 | head -c {limits.output_bytes + 1}"
    return f"cd /app; timeout -k 1 {seconds} bash -c {shlex.quote(capped)}"


@contextlib.contextmanager
def _as_sandbox_error() -> Iterator[None]:
    try:
        yield
    except SandboxError:
        raise
    except Exception as error:  # The SDK's errors and its transports' have no common class.
        raise SandboxError(f"AgentENV: {first_line(error)}") from error
