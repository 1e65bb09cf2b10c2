"""The sandbox interface, and all that its back ends have in common."""

import base64
import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

from ninefold.core.errors import InputError, ServiceLost
from ninefold.envs.sandboxes import archive
from ninefold.envs.types import Snapshot

Limit = Literal["time", "memory", "disk", "output", "sandbox"]
"""`sandbox` is for a command that brings its sandbox down."""


@dataclass(frozen=True)
class SandboxLimits:
    """For one command. Each back end also keeps to `disk_bytes` for the workspace."""

    seconds: float = 10.0
    memory_bytes: int = 1 << 30
    processes: int = 64
    """Threads count too."""
    disk_bytes: int = 32 << 20
    output_bytes: int = 1 << 16


@dataclass(frozen=True)
class ExecResult:
    output: str
    """Standard output and standard error together."""
    status: int
    limit: Limit | None = None
    """The limit that ended the command."""


class SandboxError(ServiceLost):
    """The sandbox failed, through no fault of the code inside it."""


class SandboxMissing(SandboxError, InputError):
    """No sandbox starts. Before a run that is bad input, and during one it is a lost service."""


class Sandbox(ABC):
    """Commands start in `/app`, the workspace. One that breaks a limit leaves the workspace as it was."""

    def __init__(self, limits: SandboxLimits) -> None:
        self.limits, self.paused = limits, False
        self._archive = archive.EMPTY

    def exec(self, command: str, seconds: float | None = None) -> ExecResult:
        """Run a command. `seconds` can only shorten the time limit.

        Raises SandboxError only if the back end is down, whatever the command and the files are.
        """
        if self.paused:
            raise SandboxError("the sandbox is paused")
        is_shorter = seconds is not None and seconds < self.limits.seconds
        allowed = max(seconds or 0, 0.001) if is_shorter else self.limits.seconds
        result, workspace = self._run_or_blame(command.encode(errors="replace").decode(), allowed)
        if result.limit is None:
            try:
                archive.files(workspace)
            except ValueError:
                return replace(result, limit="disk")
            self._archive = workspace
        return result

    def files(self) -> dict[str, bytes]:
        return archive.files(self._archive)

    def write(self, changes: Mapping[str, str | bytes | None]) -> None:
        """Make every change, or raise ValueError. None deletes a file."""
        encoded = {path: new.encode(errors="replace") if isinstance(new, str) else new for path, new in changes.items()}
        if len(workspace := archive.changed(self._archive, encoded)) > self.limits.disk_bytes:
            raise ValueError(f"a workspace holds at most {self.limits.disk_bytes} bytes")
        self._archive = workspace

    def pause(self) -> None:
        self.paused = True

    def resume(self) -> None:
        self.paused = False

    def fork(self) -> Self:
        """A running twin, which shares nothing with this one from now on."""
        twin = copy.copy(self)
        twin.paused = False
        return twin

    def snapshot(self) -> Snapshot:
        """Any back end can restore the `workspace` of any other's."""
        return {"workspace": base64.b64encode(self._archive).decode()}

    def restore(self, snapshot: Snapshot) -> None:
        self._archive, self.paused = base64.b64decode(snapshot["workspace"]), False

    def close(self) -> None:
        self._archive, self.paused = archive.EMPTY, True

    def _run_or_blame(self, command: str, seconds: float) -> tuple[ExecResult, bytes]:
        """A lost service excuses an episode from its reward, so a command must not be able to pass for one.

        The command is at fault if it fails again and again while a harmless one, in a new sandbox, works in between.
        """
        with contextlib.suppress(SandboxError):
            return self._run(command, seconds)
        for _ in range(2):
            with contextlib.suppress(SandboxError):
                return self._run(command, seconds)
            self._probe()
        return ExecResult("", 1, "sandbox"), self._archive

    @abstractmethod
    def _run(self, command: str, seconds: float) -> tuple[ExecResult, bytes]:
        """The result, and the workspace afterwards. After a SandboxError, it can be called again."""

    @abstractmethod
    def _probe(self) -> None:
        """Raises SandboxError unless a harmless command works in a new, empty sandbox."""


def files_of(snapshot: Snapshot) -> dict[str, bytes]:
    return archive.files(base64.b64decode(snapshot["workspace"]))
