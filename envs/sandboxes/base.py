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
"""What can cut a command short. `sandbox` is for a command that brings its sandbox down."""


@dataclass(frozen=True)
class SandboxLimits:
    """The resources that one command may use. `disk_bytes` also bounds the workspace."""

    seconds: float = 10.0
    memory_bytes: int = 1 << 30
    processes: int = 64
    """Threads count too."""
    disk_bytes: int = 32 << 20
    output_bytes: int = 1 << 16


@dataclass(frozen=True)
class ExecResult:
    """What a command printed, and how it ended."""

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
    """Runs untrusted commands on a workspace of files, which is kept between commands as a tar archive.

    Commands start in `/app`, the workspace. One that breaks a limit leaves the workspace as it was.
    """

    def __init__(self, limits: SandboxLimits) -> None:
        self.limits = limits
        self.paused = False
        self._archive = archive.EMPTY

    def exec(self, command: str, seconds: float | None = None) -> ExecResult:
        """Run a command. `seconds` can only shorten the time limit.

        Raises SandboxError only if the back end is down, whatever the command and the files are.
        """
        if self.paused:
            raise SandboxError("the sandbox is paused")
        timeout = self.limits.seconds
        if seconds is not None and seconds < timeout:
            timeout = max(seconds, 0.001)
        valid_utf8 = command.encode(errors="replace").decode()
        return self._keep(*self._run_with_retries(valid_utf8, timeout))

    def files(self) -> dict[str, bytes]:
        """Return the workspace's regular files, by path."""
        return archive.read_files(self._archive)

    def write(self, changes: Mapping[str, str | bytes | None]) -> None:
        """Write all of these files, or none and raise ValueError. None deletes a file."""
        encoded = {path: new.encode(errors="replace") if isinstance(new, str) else new for path, new in changes.items()}
        workspace = archive.with_changes(self._archive, encoded)
        if len(workspace) > self.limits.disk_bytes:
            raise ValueError(f"a workspace holds at most {self.limits.disk_bytes} bytes")
        self._archive = workspace

    def pause(self) -> None:
        self.paused = True

    def resume(self) -> None:
        self.paused = False

    def fork(self) -> Self:
        """Return an independent copy, which is running even if this sandbox is paused."""
        child = copy.copy(self)
        child.paused = False
        return child

    def snapshot(self) -> Snapshot:
        """Return the state as JSON-ready data. Any back end can restore the `workspace` of any other's."""
        return {"workspace": base64.b64encode(self._archive).decode()}

    def restore(self, snapshot: Snapshot) -> None:
        """Go back to a snapshot, and resume."""
        self._archive = base64.b64decode(snapshot["workspace"])
        self.paused = False

    def close(self) -> None:
        self._archive = archive.EMPTY
        self.paused = True

    def _keep(self, result: ExecResult, workspace: bytes) -> ExecResult:
        """Take the workspace that a command has left, unless it broke a limit."""
        if result.limit is None:
            try:
                archive.read_files(workspace)
            except ValueError:
                return replace(result, limit="disk")
            self._archive = workspace
        return result

    def _run_with_retries(self, command: str, seconds: float) -> tuple[ExecResult, bytes]:
        """Run a command, and tell an outage from a command that brings its own sandbox down.

        An outage excuses an episode from its reward, so a command must not be able to pass for one.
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
        """Return the command's result and the workspace afterwards. After a SandboxError, it can be called again."""

    @abstractmethod
    def _probe(self) -> None:
        """Raise SandboxError unless a harmless command works in a new, empty sandbox."""


def snapshot_files(snapshot: Snapshot) -> dict[str, bytes]:
    """Return the regular files in a sandbox's snapshot, by path."""
    return archive.read_files(base64.b64decode(snapshot["workspace"]))
