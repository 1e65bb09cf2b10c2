"""Tasks whose own script judges the final workspace, as Harbor's do."""

import contextlib
import functools
import json
import math
import random
import re
import secrets
import shlex
import sys
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from ninefold.envs.coding.terminal import Terminal
from ninefold.envs.sandboxes.base import Limits, files_of
from ninefold.envs.sandboxes.shells import Shells
from ninefold.envs.types import Answer, Call, Snapshot, Solution, Task, Verdict
from ninefold.errors import InputError

_COMMAND_SECONDS = 60.0
# Files that Python or pytest would load by themselves.
_HOOK = re.compile(
    r"(.*/)?((conftest|sitecustomize|usercustomize|pytest)\.py|_?pytest/.*|[^/]*\.pth|\.?pytest\.(ini|toml))"
)
_GRADE = """rm -rf /tests /logs/verifier; mkdir -p /logs/verifier; mv {parcel} /tests; find /app -type l -delete
env {variables} bash /tests/test.sh >/dev/null 2>&1
cp -RP /logs/verifier /app/{parcel}"""


class Harbor:
    name, domain, slow = "harbor", "coding", True
    max_level = 1
    words: tuple[str, ...] = ()

    def __init__(self, shells: Shells) -> None:
        self._shells = shells

    def generate(self, rng: random.Random, level: int) -> Task:
        raise InputError("data.coding: harbor tasks are not generated, so name a folder of them")

    def open(self, task: Task) -> Terminal:
        sandbox = self._shells.open(_limits(task, _COMMAND_SECONDS), task.data["files"])
        if task.data["executable"]:
            sandbox.exec(shlex.join(["chmod", "+x", "--", *task.data["executable"]]))
        return Terminal(sandbox)

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        """In a new sandbox with a copy of the workspace, so no process or reward file of the agent's is there."""
        data, parcel = task.data, secrets.token_hex(16)
        paths = [*files_of(snapshot), *data["files"]]
        hooks = {path: data["files"].get(path) for path in paths if _HOOK.fullmatch(path) or _shadows(path, data)}
        variables = shlex.join(f"{key}={value}" for key, value in data["env"].items())
        with contextlib.closing(self._shells.open(_limits(task, data["seconds"]), {})) as sandbox:
            sandbox.restore({"workspace": snapshot["workspace"]})
            try:
                sandbox.write(hooks | {f"{parcel}/{path}": text for path, text in data["tests"].items()})
            except ValueError as error:
                return Verdict(0.0, f"the tests cannot be put in place: {error}")
            if limit := sandbox.exec(_GRADE.format(parcel=parcel, variables=variables)).limit:
                return Verdict(0.0, f"the tests broke the {limit} limit")
            return _reward(*(sandbox.files().get(f"{parcel}/reward.{kind}", b"") for kind in ("json", "txt")))

    def solve(self, task: Task, care: float) -> Solution:
        yield Call("shell", {"command": task.data["solution"]})
        yield Answer("Done.")


def _shadows(path: str, data: Mapping[str, Any]) -> bool:
    """Whether `python -m` would load this new file in place of a module that is installed."""
    module = re.fullmatch(r"(\w+)(/__init__)?(\.[\w-]+)?\.(py|pyc|so)", path)
    return bool(module and path not in data["files"] and module[1] in _installed())


@functools.cache
def _installed() -> set[str]:
    return {*sys.stdlib_module_names, *metadata.packages_distributions()}


def _limits(task: Task, seconds: float) -> Limits:
    return Limits(seconds, memory_bytes=task.data["megabytes"] << 20, processes=256)


def _reward(named: bytes, single: bytes) -> Verdict:
    """The JSON file wins. Of several named numbers, `reward` counts, or else their mean."""
    try:
        value = json.loads(named or single)
        if isinstance(value, dict):
            value = value.get("reward", math.fsum(value.values()) / len(value))
        if 0 <= value <= 1:
            return Verdict(float(value), "the tests' reward")
    except (TypeError, ValueError, ArithmeticError, RecursionError):
        pass
    return Verdict(0.0, "the tests wrote no reward from 0 to 1")
