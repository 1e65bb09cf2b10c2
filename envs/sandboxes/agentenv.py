"""AgentENV's microVMs, through the E2B SDK."""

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
_SLACK_SECONDS = 60
_PARCEL = "/app/.ninefold.tar"
_UNPACK = f"cd /app && find . -mindepth 1 ! -path ./.ninefold.tar -delete && tar -xf {_PARCEL} && rm {_PARCEL}"


class AgentEnv(Sandbox):
    """A microVM. One that fails is dropped, and the next command starts another from the latest snapshot.

    So pausing, resuming and saving never raise: the last command could have made any of them fail.
    """

    def __init__(self, limits: SandboxLimits, url: str, template: str, lifetime: int) -> None:
        """`lifetime` is how many seconds the server keeps a running machine that hears nothing from us."""
        super().__init__(limits)
        self._url = url
        # Both addresses are given, or the SDK would turn to E2B's own service.
        self._api: dict[str, Any] = {"api_url": url, "sandbox_url": url, "debug": False}
        self._template, self._lifetime = template, lifetime
        self._saved: str | None = None
        """The machine's latest snapshot on the server."""
        self._origin: str | None = None
        """The snapshot that the next machine starts from."""
        self._there: bytes | None = None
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
        twin, was_paused = super().fork(), self.paused
        self.resume()
        twin._machine = self._forked()
        twin._saved = None
        twin._there = self._there
        if was_paused:
            self.pause()
        return twin

    def snapshot(self) -> Snapshot:
        if self._machine and not self.paused:
            with contextlib.suppress(SandboxError), _ours():
                latest = self._machine.create_snapshot().snapshot_id
                self._forget()
                self._saved = self._origin = latest
        return super().snapshot() | {"machine": self._origin}

    def restore(self, snapshot: Snapshot) -> None:
        self._kill()
        self._origin = snapshot.get("machine")
        super().restore(snapshot)
        # Now, since the snapshot on the server goes when the sandbox that made it is closed.
        self._running()

    def close(self) -> None:
        self._kill()
        self._forget()
        super().close()

    def _run(self, command: str, seconds: float) -> tuple[ExecResult, bytes]:
        limits = self.limits
        with self._dropped_on_failure():
            machine = self._running()
            machine.set_timeout(self._lifetime + math.ceil(seconds))
            if self._there is not self._archive:
                machine.files.write(_PARCEL, self._archive, user="root")
                machine.commands.run(_UNPACK, user="root")
            self._there = None
            confined = (
                f"prlimit --data={limits.memory_bytes} --fsize={limits.disk_bytes} bash -c {shlex.quote(command)}"
            )
            capped = f"set -o pipefail; {confined} </dev/null 2>&1 | head -c {limits.output_bytes + 1}"
            start = time.monotonic()
            ended = self._call(f"cd /app; timeout -k 1 {seconds} bash -c {shlex.quote(capped)}", seconds)
            limit: Limit | None = None
            if len(ended.stdout.encode()) > limits.output_bytes:
                limit = "output"
            elif ended.exit_code in (124, 137) and time.monotonic() - start >= seconds:
                limit = "time"
            else:
                packed = self._call(f"({archive.PACK}) | head -c {limits.disk_bytes} | base64 -w0", 0)
                self._there = base64.b64decode(packed.stdout)
        return ExecResult(ended.stdout[: limits.output_bytes], ended.exit_code, limit), self._there or b""

    def _probe(self) -> None:
        with contextlib.closing(AgentEnv(SandboxLimits(), self._url, self._template, self._lifetime)) as new:
            new._run("true", SandboxLimits.seconds)
        # The server works, so an earlier command may have spoilt the machine that was saved.
        self._origin = None

    def _call(self, command: str, seconds: float) -> e2b.CommandResult:
        try:
            return self._running().commands.run(command, user="root", timeout=seconds + _SLACK_SECONDS)
        except e2b.CommandExitException as ended:
            return ended

    def _running(self) -> e2b.Sandbox:
        if not self._machine and self._origin:
            # The server may no longer have the snapshot. The workspace is all here.
            with contextlib.suppress(SandboxError):
                self._machine = self._start(self._origin)
        if not self._machine:
            self._machine = self._start(self._template)
        return self._machine

    def _start(self, template: str) -> e2b.Sandbox:
        with _ours():
            return e2b.Sandbox.create(
                template,
                timeout=self._lifetime,
                metadata={"owner": "ninefold"},
                secure=True,
                allow_internet_access=False,
                lifecycle={"on_timeout": "kill"},
                **self._api,
            )

    def _forked(self) -> e2b.Sandbox:
        """A request can succeed while the fork that it asked for fails."""
        for _ in range(_FORK_ATTEMPTS):
            with _ours():
                (twin,) = self._running().fork(timeout=self._lifetime, count=1)
            if not isinstance(twin, Exception):
                return twin
        raise SandboxError(f"AgentENV: {twin}")

    @contextlib.contextmanager
    def _dropped_on_failure(self) -> Iterator[None]:
        try:
            with _ours():
                yield
        except SandboxError:
            self._kill()
            raise

    def _kill(self) -> None:
        if self._machine:
            with contextlib.suppress(SandboxError), _ours():
                self._machine.kill()
        self._machine = None
        self._there = None

    def _forget(self) -> None:
        if self._saved:
            with contextlib.suppress(SandboxError), _ours():
                e2b.Sandbox.delete_snapshot(self._saved, **self._api)
        self._saved = None


@contextlib.contextmanager
def _ours() -> Iterator[None]:
    try:
        yield
    except SandboxError:
        raise
    except Exception as error:  # The SDK's errors and its transports' have no common class.
        raise SandboxError(f"AgentENV: {first_line(error)}") from error
