"""AgentENV's microVMs, through the E2B SDK."""

import base64
import contextlib
import math
import shlex
import time
from collections.abc import Iterator
from typing import Any, Self

import e2b

from ninefold.envs.sandboxes import archive
from ninefold.envs.sandboxes.base import Limit, Limits, Result, Sandbox, SandboxError
from ninefold.envs.types import Snapshot
from ninefold.errors import first_line

_FORK_ATTEMPTS = 3
_SLACK_SECONDS = 60
_PARCEL = "/app/.ninefold.tar"
_UNPACK = f"cd /app && find . -mindepth 1 ! -path ./.ninefold.tar -delete && tar -xf {_PARCEL} && rm {_PARCEL}"


class AgentEnv(Sandbox):
    def __init__(self, limits: Limits, url: str, template: str, lifetime: int) -> None:
        """`lifetime` is how many seconds the server keeps a running machine that hears nothing from us."""
        super().__init__(limits)
        # Both addresses are given, or the SDK would turn to E2B's own service.
        self._api: dict[str, Any] = {"api_url": url, "sandbox_url": url, "debug": False}
        self._template, self._lifetime = template, lifetime
        self._saved: str | None = None
        """The machine's latest snapshot on the server."""
        self._there: bytes | None = None
        """The workspace as the machine has it, if that is known."""
        self._start(template)

    def pause(self) -> None:
        with _ours():
            self._machine.pause()
        super().pause()

    def resume(self) -> None:
        with _ours():
            self._machine.connect(timeout=self._lifetime)
        super().resume()

    def fork(self) -> Self:
        twin, was_paused = super().fork(), self.paused
        self.resume()
        twin._machine, twin._saved = self._forked(), None
        if was_paused:
            self.pause()
        return twin

    def snapshot(self) -> Snapshot:
        if not self.paused:
            with _ours():
                latest = self._machine.create_snapshot().snapshot_id
            self._forget()
            self._saved = latest
        return super().snapshot() | {"machine": self._saved}

    def restore(self, snapshot: Snapshot) -> None:
        self._kill()
        try:
            self._start(snapshot.get("machine") or self._template)
        except SandboxError:
            # The server's snapshot went with the sandbox that made it. The workspace is all here.
            self._start(self._template)
        super().restore(snapshot)

    def close(self) -> None:
        self._kill()
        self._forget()
        super().close()

    def _run(self, command: str, seconds: float) -> tuple[Result, bytes]:
        limits = self.limits
        with _ours():
            self._machine.set_timeout(self._lifetime + math.ceil(seconds))
            if self._there is not self._archive:
                self._machine.files.write(_PARCEL, self._archive, user="root")
                self._machine.commands.run(_UNPACK, user="root")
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
        return Result(ended.stdout[: limits.output_bytes], ended.exit_code, limit), self._there or b""

    def _call(self, command: str, seconds: float) -> e2b.CommandResult:
        try:
            return self._machine.commands.run(command, user="root", timeout=seconds + _SLACK_SECONDS)
        except e2b.CommandExitException as ended:
            return ended

    def _start(self, template: str) -> None:
        with _ours():
            self._machine = e2b.Sandbox.create(
                template,
                timeout=self._lifetime,
                metadata={"owner": "ninefold"},
                secure=True,
                allow_internet_access=False,
                lifecycle={"on_timeout": "kill"},
                **self._api,
            )
        self._there = None

    def _forked(self) -> e2b.Sandbox:
        """A request can succeed while the fork that it asked for fails."""
        for _ in range(_FORK_ATTEMPTS):
            with _ours():
                (twin,) = self._machine.fork(timeout=self._lifetime, count=1)
            if not isinstance(twin, Exception):
                return twin
        raise SandboxError(f"AgentENV: {twin}")

    def _kill(self) -> None:
        with contextlib.suppress(SandboxError), _ours():
            self._machine.kill()

    def _forget(self) -> None:
        if self._saved:
            with contextlib.suppress(SandboxError), _ours():
                e2b.Sandbox.delete_snapshot(self._saved, **self._api)
        self._saved = None


@contextlib.contextmanager
def _ours() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The SDK's errors and its transports' have no common class.
        raise SandboxError(f"AgentENV: {first_line(error)}") from error
