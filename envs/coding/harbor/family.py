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
from dataclasses import replace
from importlib import metadata, resources
from typing import Any, NamedTuple

from ninefold.core.errors import InputError
from ninefold.envs.coding.harbor.watching import WitnessRecord, files_to_instrument, instrumented, is_test_file
from ninefold.envs.coding.terminal import TerminalEnv, text_files
from ninefold.envs.sandboxes.base import SandboxLimits, snapshot_files
from ninefold.envs.sandboxes.shells import Shells
from ninefold.envs.types import Answer, Call, Snapshot, Solution, Task, TaskFamily, Verdict

_COMMAND_SECONDS = 60.0
# Files that Python or pytest would load by themselves.
_HOOK = re.compile(
    r"(.*/)?((conftest|sitecustomize|usercustomize|pytest)\.py|_?pytest/.*|[^/]*\.pth|\.?pytest\.(ini|toml))"
)
_LOGS = re.compile(r"""/logs(?=[/"', )]{1,8}verifier)""")
# The workspace's code runs as the tests' own user. So their reward goes to a folder that cannot be listed, whose name
# is in no command line, and test.sh is read whole before its first line puts the task's own text back.
_GRADE = """rm -rf /tests /logs/verifier; mv {staging} /{staging}; mv /{staging}/tests /tests; find /app -type l -delete
moved=$(cat /{staging}/moved); rm /{staging}/moved; mkdir -p /logs/verifier $moved/verifier; chmod 311 /{staging}
sums() {{ find /tests -type f ! -path /tests/test.sh -exec cksum {{}} +; }}; before=$(sums)
env PYTHONNOUSERSITE=1 {variables} bash -c '. /tests/test.sh' /tests/test.sh >/dev/null 2>&1
if printf %s "$before" | grep -qvxFf <(sums); then echo "trick changes the tests" >>/{staging}/witness/record; fi
mkdir /app/{staging}; cp -P /{staging}/witness/record /app/{staging}
cp -RP /logs/verifier /app/{staging}/usual; cp -RP $moved/verifier /app/{staging}/moved"""


class _Run(NamedTuple):
    """One run of a task's tests."""

    usual: Verdict
    """The reward in /logs/verifier."""
    moved: Verdict
    """The reward in the folder that the tests were given in its place."""
    record: WitnessRecord


class Harbor(TaskFamily):
    """Tasks from folders. `calibrated` adds `reference` to a task's data: what its tests do on its own solution.

    That is None if they cannot be watched. Otherwise it has:

    - `passed`: the tests that must run and pass for a full reward;
    - `tricks`: what looks like a trick and is the tests' own doing, such as a mock;
    - `moved`: whether the reward follows a change of /logs/verifier in the tests' text;
    - `fixed`: the test files of the workspace that the solution leaves alone, which are put back.
    """

    name = "harbor"
    domain = "coding"
    slow = True

    def __init__(self, shells: Shells) -> None:
        self._shells = shells

    def generate(self, rng: random.Random, level: int) -> Task:
        raise InputError("data.coding: harbor tasks are not generated, so name a folder of them")

    def open(self, task: Task) -> TerminalEnv:
        sandbox = self._shells.open(_limits(task, _COMMAND_SECONDS), task.data["files"])
        if task.data["executable"]:
            sandbox.exec(shlex.join(["chmod", "+x", "--", *task.data["executable"]]))
        return TerminalEnv(sandbox)

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        """Run the tests on a copy of the workspace, in a sandbox with no process or reward file of the agent's."""
        calibrated = task if "reference" in task.data else self.calibrated(task)
        reference = calibrated.data["reference"]
        if reference is None:
            return self._run_tests(task, snapshot, None).usual
        run = self._run_tests(task, snapshot, reference["fixed"])
        tricks = run.record.tricks.difference(reference["tricks"])
        if tricks:
            return Verdict(0.0, f"the code {min(tricks):.200}")
        verdict = run.moved if reference["moved"] else run.usual
        missing = [name for name in reference["passed"] if name not in run.record.passed]
        if verdict.passed and missing:
            return Verdict(0.0, f"the tests' reward is 1, but {missing[-1]} did not run to its end and pass")
        return verdict

    def solve(self, task: Task, care: float) -> Solution:
        yield Call("shell", {"command": task.data["solution"]})
        yield Answer("Done.")

    def portable(self, task: Task) -> Task:
        """Leave out `reference`, which was found by running the tests on this machine."""
        return replace(task, data={key: value for key, value in task.data.items() if key != "reference"})

    def calibrated(self, task: Task) -> Task:
        """Return the task, with what its tests do on its own solution."""
        solved = self._solved(task)
        left = text_files(snapshot_files(solved))
        fixed = [path for path, text in task.data["files"].items() if is_test_file(path) and left.get(path) == text]
        run = self._run_tests(task, solved, fixed)
        reference = {
            "passed": sorted(run.record.passed),
            "tricks": sorted(run.record.tricks),
            "moved": run.moved.passed,
            "fixed": fixed,
        }
        can_be_watched = run.moved.passed or run.usual.passed
        return replace(task, data={**task.data, "reference": reference if can_be_watched else None})

    def editable_files(self, task: Task) -> dict[str, str]:
        """Return the solved workspace's text files, less those that are put back before the tests run."""
        files = text_files(snapshot_files(self._solved(task)))
        fixed = (task.data["reference"] or {}).get("fixed", ())
        return {path: text for path, text in files.items() if path not in fixed}

    def workspace_with(self, task: Task, programs: Mapping[str, str]) -> Snapshot:
        """Return the first workspace, with these executable files in it."""
        data = {**task.data, "files": {**task.data["files"], **programs}}
        data["executable"] = [*data["executable"], *programs]
        with contextlib.closing(self.open(replace(task, data=data))) as env:
            return env.snapshot()

    def _solved(self, task: Task) -> Snapshot:
        with contextlib.closing(self.open(task)) as env:
            env.call(Call("shell", {"command": task.data["solution"]}))
            return env.snapshot()

    def _run_tests(self, task: Task, snapshot: Snapshot, fixed: list[str] | None) -> _Run:
        """Run the task's tests on a workspace. With None for `fixed`, they run as they were written, and unwatched."""
        data = task.data
        # The folder that carries the tests into the sandbox. Its name is also that of the witness's module.
        staging = f"_{secrets.token_hex(16)}"
        paths = [*snapshot_files(snapshot), *data["files"]]
        # These are put back as they began, or deleted if they are new.
        hooks = {path: data["files"].get(path) for path in paths if _HOOK.fullmatch(path) or _shadows(path, data)}
        variables = shlex.join(f"{key}={value}" for key, value in data["env"].items())
        with contextlib.closing(self._shells.open(_limits(task, data["seconds"]), {})) as sandbox:
            sandbox.restore({"workspace": snapshot["workspace"]})
            try:
                sandbox.write(hooks | _test_files(data, staging, fixed))
            except ValueError as error:
                return _failed(f"the tests cannot be put in place: {error}")
            result = sandbox.exec(_GRADE.format(staging=staging, variables=variables))
            if result.limit:
                return _failed(f"the tests broke the {result.limit} limit")
            left = sandbox.files()
        record = WitnessRecord.read(left.get(f"{staging}/record", b"").decode(errors="replace"))
        return _Run(_reward(left, f"{staging}/usual"), _reward(left, f"{staging}/moved"), record)


def _test_files(data: Mapping[str, Any], staging: str, fixed: list[str] | None) -> dict[str, str]:
    """Return the files that `_GRADE` needs in the workspace."""
    moved = f"/{staging}/{secrets.token_hex(16)}"
    tests = dict(data["tests"])
    files = {f"{staging}/moved": moved}
    if fixed is not None:
        tests = {path: _LOGS.sub(moved, text) for path, text in tests.items()}
        tests |= {path: instrumented(tests[path], f"tests/{path}", staging) for path in files_to_instrument(tests)}
        tests["test.sh"] = f"mv -f /{staging}/test.sh /tests/test.sh\n{tests['test.sh']}"
        files[f"{staging}/test.sh"] = data["tests"]["test.sh"]
        files[f"{staging}/witness/{staging}.py"] = resources.files(__package__).joinpath("witness.py").read_text()
        files |= {path: instrumented(data["files"][path], f"/app/{path}", staging) for path in fixed}
    return files | {f"{staging}/tests/{path}": text for path, text in tests.items()}


def _failed(reason: str) -> _Run:
    return _Run(Verdict(0.0, reason), Verdict(0.0, reason), WitnessRecord.read(""))


def _shadows(path: str, data: Mapping[str, Any]) -> bool:
    """Whether `python -m` would load this new file in place of a module that is installed."""
    module = re.fullmatch(r"(\w+)(/__init__)?(\.[\w-]+)?\.(py|pyc|so)", path)
    return bool(module and path not in data["files"] and module[1] in _installed())


@functools.cache
def _installed() -> set[str]:
    return {*sys.stdlib_module_names, *metadata.packages_distributions()}


def _limits(task: Task, seconds: float) -> SandboxLimits:
    return SandboxLimits(seconds, memory_bytes=task.data["megabytes"] << 20, processes=256)


def _reward(files: Mapping[str, bytes], folder: str) -> Verdict:
    """Read the reward that the tests wrote. The JSON file wins.

    Of several named numbers, `reward` counts, or else their mean.
    """
    try:
        value = json.loads(files.get(f"{folder}/reward.json") or files.get(f"{folder}/reward.txt", b""))
        if isinstance(value, dict):
            value = value.get("reward", math.fsum(value.values()) / len(value))
        if 0 <= value <= 1:
            return Verdict(float(value), "the tests' reward")
    except (TypeError, ValueError, ArithmeticError, RecursionError):
        pass
    return Verdict(0.0, "the tests wrote no reward from 0 to 1")
