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
    """Where the shell commands of coding tasks run. Kernel and web tasks always run under local bubblewrap."""

    shell: str = setting("bubblewrap", choices=("bubblewrap", "agentenv"))
    """The back end: `bubblewrap` for a jail on the worker's own machine, or `agentenv` for microVMs on a server."""
    url: str | None = None
    """The AgentENV server's address. Its key is read from `E2B_API_KEY`. Null only with `bubblewrap`."""
    template: str | None = None
    """The AgentENV template that machines start from, with bash, GNU tar, `prlimit` and `python`. Null only with
    `bubblewrap`."""
    lifetime: int = setting(300, at_least=1)
    """Seconds of silence after which the AgentENV server kills a running machine."""


@dataclass(eq=False)
class Shells:
    """Opens sandboxes that have a shell, on the configured back end."""

    config: SandboxConfig
    expected: bool = False
    """Whether the run began with a shell. One that then fails to start is down, and nothing stands in for it."""
    _has_worked = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle with `expected` set if a shell has worked, so that a worker knows what the driver found."""
        return Shells, (self.config, self.expected or self._has_worked)

    def open(self, limits: SandboxLimits, files: Mapping[str, str | bytes]) -> Sandbox:
        """Return a new sandbox that holds the files."""
        self.require()
        config = self.config
        if config.shell == "bubblewrap":
            sandbox: Sandbox = bubblewrap.BubblewrapSandbox(limits)
        else:
            sandbox = _open_agentenv(limits, config.url, config.template, config.lifetime)
        try:
            sandbox.write(files)
        except ValueError:
            sandbox.close()
            raise
        return sandbox

    def require(self) -> None:
        """Raise SandboxMissing, with what to install, if there is no shell."""
        problem = self.missing()
        if problem:
            raise SandboxMissing(problem)

    def missing(self) -> str | None:
        """Return why there is no shell, or None if there is one. A configured server that does not answer raises."""
        if self.expected:
            return None
        if self.config.shell == "agentenv":
            _require_agentenv(self.config.url, self.config.template, self.config.lifetime)
        else:
            problem = bubblewrap.missing()
            if problem:
                return problem
        self._has_worked = True
        return None

    def run(
        self, command: str, limits: SandboxLimits, files: Mapping[str, str | bytes]
    ) -> tuple[ExecResult, dict[str, bytes]]:
        """Run one command in a new sandbox. Returns its result, and the files that it leaves."""
        with contextlib.closing(self.open(limits, {})) as sandbox:
            try:
                sandbox.write(files)
            except ValueError as error:
                return ExecResult(str(error), 1, "disk"), {}
            return sandbox.exec(command), sandbox.files()


LOCAL_SHELLS = Shells(SandboxConfig())
"""Bubblewrap on this machine, whatever the run's config says."""


@functools.cache
def _require_agentenv(url: str | None, template: str | None, lifetime: int) -> None:
    if not importlib.util.find_spec("e2b"):
        raise InputError("sandbox.shell: agentenv needs the E2B SDK; install it with `pip install '.[agentenv]'`")
    if not os.environ.get("E2B_API_KEY"):
        raise InputError("sandbox.shell: agentenv needs the server's key in the variable E2B_API_KEY")
    try:
        _open_agentenv(SandboxLimits(), url, template, lifetime).close()
    except SandboxError as error:
        raise SandboxMissing(f"sandbox.url: cannot start {template} at {url} ({error})") from error


def _open_agentenv(limits: SandboxLimits, url: str | None, template: str | None, lifetime: int) -> Sandbox:
    from ninefold.envs.sandboxes.agentenv import AgentEnvSandbox  # The E2B SDK is optional.

    if not url:
        raise InputError("sandbox.url: must be set when sandbox.shell is agentenv")
    if not template:
        raise InputError("sandbox.template: must be set when sandbox.shell is agentenv")
    return AgentEnvSandbox(limits, url, template, lifetime)
