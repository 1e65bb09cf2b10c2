"""Choosing the back end that gives a task its shell."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ninefold.core.errors import InputError
from ninefold.core.settings import setting
from ninefold.envs.sandboxes import bubblewrap
from ninefold.envs.sandboxes.base import ExecResult, Sandbox, SandboxError, SandboxLimits, SandboxMissing


@dataclass
class SandboxConfig:
    shell: str = setting("bubblewrap", among=("bubblewrap", "agentenv"))
    url: str | None = None
    template: str | None = None
    lifetime: int = setting(300, least=1)


@dataclass(eq=False)
class Shells:
    """Opens sandboxes of the configured back end."""

    config: SandboxConfig
    expected: bool = False
    """Whether the run began with a shell. One that then fails to start is down, and nothing stands in for it."""
    _has_worked = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker learns from its copy what the driver found."""
        return Shells, (self.config, self.expected or self._has_worked)

    def open(self, limits: SandboxLimits, files: Mapping[str, str | bytes]) -> Sandbox:
        """A new sandbox that holds the files."""
        self.require()
        config = self.config
        if config.shell == "bubblewrap":
            sandbox: Sandbox = bubblewrap.Bubblewrap(limits)
        else:
            sandbox = _agentenv(limits, config.url, config.template, config.lifetime)
        try:
            sandbox.write(files)
        except ValueError:
            sandbox.close()
            raise
        return sandbox

    def require(self) -> None:
        """Raises SandboxMissing, with what to install, where there is no shell."""
        if missing := self.missing():
            raise SandboxMissing(missing)

    def missing(self) -> str | None:
        """Why there is no shell, if there is none. A server that was asked for and does not answer is an error."""
        if self.expected:
            return None
        if self.config.shell == "agentenv":
            _require_agentenv(self.config.url, self.config.template, self.config.lifetime)
        elif missing := bubblewrap.missing():
            return missing
        self._has_worked = True
        return None

    def run(
        self, command: str, limits: SandboxLimits, files: Mapping[str, str | bytes]
    ) -> tuple[ExecResult, dict[str, bytes]]:
        """One command in a clean sandbox: its result, and the files that it leaves."""
        with contextlib.closing(self.open(limits, {})) as sandbox:
            try:
                sandbox.write(files)
            except ValueError as error:
                return ExecResult(str(error), 1, "disk"), {}
            return sandbox.exec(command), sandbox.files()


LOCAL = Shells(SandboxConfig())


@functools.cache
def _require_agentenv(url: str | None, template: str | None, lifetime: int) -> None:
    if not importlib.util.find_spec("e2b"):
        raise InputError("sandbox.shell: agentenv needs the E2B SDK; install it with `pip install '.[agentenv]'`")
    if not os.environ.get("E2B_API_KEY"):
        raise InputError("sandbox.shell: agentenv needs the server's key in the variable E2B_API_KEY")
    try:
        _agentenv(SandboxLimits(), url, template, lifetime).close()
    except SandboxError as error:
        raise SandboxMissing(f"sandbox.url: cannot start {template} at {url} ({error})") from error


def _agentenv(limits: SandboxLimits, url: str | None, template: str | None, lifetime: int) -> Sandbox:
    from ninefold.envs.sandboxes.agentenv import AgentEnv

    if not (url and template):
        raise InputError(f"sandbox.{'template' if url else 'url'}: agentenv needs it")
    return AgentEnv(limits, url, template, lifetime)
