"""An entry of `envs` that names a `verifiers` environment, as a task family."""

import functools
import math
import os
import secrets
import shutil
import socket
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from ninefold.core.errors import InputError, ServiceLost
from ninefold.core.user_code.calls import CALL_LIMITS, CallFailed
from ninefold.core.user_code.digests import fingerprint_target
from ninefold.core.user_code.targets import add_import_path, user_code_errors
from ninefold.envs.custom.verifiers.ninefold_host.serving import TICK_SECONDS
from ninefold.envs.custom.verifiers.process import HostProcess
from ninefold.envs.custom.verifiers.tasks import task_lists
from ninefold.envs.outside_agent import Gateway, OutsideAgent
from ninefold.envs.types import Environment, Snapshot, Task, TaskFamily, TaskLists, Verdict

_starting = threading.Lock()


class VerifiersConfig(BaseModel):
    """The keys of the entry. docs/verifiers.md describes them."""

    model_config = ConfigDict(extra="forbid", strict=True)

    verifiers: str
    python: str | None = None
    args: dict[str, Any] = {}
    eval_args: dict[str, Any] = {}
    max_tasks: PositiveInt | None = None
    most_open: PositiveInt = 64
    network: bool = False


class VerifiersFamily(TaskFamily):
    """The environment lists the tasks, makes the model requests, and scores. Each process that asks has one host."""

    is_user_code = True
    brings_agent = True
    lists_tasks = True
    reads_rows = True
    slow = True
    can_pause = False

    def __init__(self, name: str, entry: Mapping[str, Any]) -> None:
        self.name = name
        self.domain = name
        self._key = f"envs.{name}"
        try:
            self._config = VerifiersConfig.model_validate(entry)
        except ValidationError as error:
            first = error.errors()[0]
            is_unknown = first["type"] == "extra_forbidden"
            problem = "is not a key; the environment's own go in `args`" if is_unknown else first["msg"].lower()
            raise InputError(f"{self._key}.{first['loc'][0]}: {problem}") from None
        python = shutil.which(os.path.expanduser(self._config.python or sys.executable))
        if python is None:
            raise InputError(f"{self._key}.python: there is no program {self._config.python}")
        # Not resolved, since a virtual environment's interpreter is a link.
        self._python = os.path.abspath(python)
        self.most_open = self._config.most_open
        add_import_path(Path.cwd())
        self._folders = _user_folders()
        self._host: HostProcess | None = None
        self._code: dict[str, str] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tasks"} | {"_host": None}

    @property
    def uses_sandbox(self) -> bool:
        return False

    def can_solve(self, task: Task | None = None) -> bool:
        return False

    def listed_tasks(self) -> TaskLists:
        return self._tasks

    @functools.cached_property
    def _tasks(self) -> TaskLists:
        with user_code_errors(self._key):
            host = self.host()
            lists = task_lists(self.name, host.tasks())
        arguments = self._config.model_dump(include={"verifiers", "args", "eval_args"})
        code = {f"{label} (in {self._key})": digest for label, digest in sorted(host.fingerprint.items())}
        self.fingerprint = fingerprint_target(self._key, arguments) | code
        return lists

    def read(self, row: Mapping[str, Any]) -> Task:
        raise InputError(f"{self._key}: has its own tasks and plays them itself, so it takes no file")

    def open(self, task: Task) -> Environment:
        return _Episode(self, task)

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        """The environment has scored the episode already, as the last part of playing it."""
        if not snapshot:
            return Verdict(0.0, "it was cut off before it was scored")
        reward = snapshot["reward"]
        if snapshot["error"] and not reward:
            return Verdict(0.0, snapshot["error"], crashed=True)
        parts = [f"{name} {value:g}" for name, value in snapshot["parts"].items()]
        return Verdict(reward, "; ".join(filter(None, [f"scored {reward:g}", ", ".join(parts), snapshot["error"]])))

    def host(self) -> HostProcess:
        """Return this process's host, starting one if none is running."""
        with _starting:
            if self._host is None or not self._host.is_alive:
                settings = self._config.model_dump()
                settings |= {"name": self._config.verifiers, "key": self._key, "folders": self._folders}
                host = HostProcess(self._python, settings)
                self._code = self._code or host.fingerprint
                if host.fingerprint != self._code:
                    host.close()
                    raise ServiceLost(f"{self._key}: its code is not what the run began with")
                self._host = host
            return self._host


class _Episode(Environment, OutsideAgent):
    """One episode, which the host plays against the gateway. Its snapshot is the outcome."""

    def __init__(self, family: VerifiersFamily, task: Task) -> None:
        self._family = family
        self._row = task.data["row"]
        self._outcome: Snapshot = {}

    def run(self, gateway: Gateway) -> None:
        host = self._family.host()
        # The library's clients cannot use a Unix socket.
        listener = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        key = secrets.token_urlsafe()
        gateway.serve(listener, key)
        outcome = host.play(self._row, url, key, _StepTimer(gateway).tick)
        reward = outcome["reward"]
        if not _is_number(reward):
            raise CallFailed(f"a score must be a finite number, not {reward!r:.40}")
        parts = {name: value for name, value in (outcome["parts"] or {}).items() if _is_number(value)}
        # A rubric is not at fault if it fails on an episode whose last turn it never got.
        error = None if gateway.over.is_set() else outcome["error"] or None
        self._outcome = {"reward": float(reward), "parts": parts, "error": error}

    def snapshot(self) -> Snapshot:
        return dict(self._outcome)


class _StepTimer:
    """Holds an episode to the time limit from one model request to the next, or to its score.

    It counts the host's ticks, so time in which another episode blocks the host is not held against this one.
    """

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._ticks = 0
        self._waited_at_most = -math.inf

    def tick(self) -> None:
        before = time.monotonic()
        own_seconds = self._gateway.own_seconds()
        has_waited = before - own_seconds > self._waited_at_most
        self._waited_at_most = time.monotonic() - own_seconds + 1e-4
        self._ticks = 0 if has_waited else self._ticks + 1
        if self._ticks * TICK_SECONDS > CALL_LIMITS.seconds:
            raise CallFailed(f"it took more than rollout.call_timeout={CALL_LIMITS.seconds:g} seconds")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _user_folders() -> list[str]:
    """Return where a user's own modules are looked for: the import path, less this interpreter's libraries."""
    folders = [Path(folder).absolute() for folder in sys.path]
    libraries = Path(os.__file__).parent
    return [
        str(folder)
        for folder in folders
        if folder.is_dir()
        and not folder.is_relative_to(libraries)
        and {"site-packages", "dist-packages"}.isdisjoint(folder.parts)
    ]
