"""Repair a package of several modules, with a shell and visible tests. Hidden cases judge it from outside."""

import random
import re
from dataclasses import dataclass
from typing import Any

from ninefold.envs.coding import steps
from ninefold.envs.coding.execution import calls
from ninefold.envs.coding.terminal import TerminalEnv
from ninefold.envs.sandboxes.base import SandboxLimits, snapshot_files
from ninefold.envs.sandboxes.shells import Shells
from ninefold.envs.types import Answer, Call, Snapshot, Solution, Task, TaskFamily, Verdict

PACKAGE = "series"
MODULES = ("basics", "cleaning", "windows", "scaling", "ranking", "reports", "exports")
_TEST = "python -m unittest -f 2>&1 | grep -E '^(FAIL:|ERROR:|OK)'"


@dataclass
class _Function:
    """One function of the package. It applies the function that it `uses`, if any, and then its own step."""

    module: str
    name: str
    step: steps.ListOperation
    uses: "_Function | None"
    code: str
    """The step as it is written, which may have a fault."""

    def codes(self, *, repaired: bool) -> list[str]:
        """Return the code of each step that a call goes through, in order."""
        earlier = self.uses.codes(repaired=repaired) if self.uses else []
        return [*earlier, self.step.code if repaired else self.code]

    def source(self) -> str:
        first = f"Apply {self.uses.name}, then" if self.uses else "Take a list of integers and"
        inner = f"    xs = {self.uses.name}(xs)\n" if self.uses else ""
        return f'def {self.name}(xs):\n    """{first} {self.step.description}."""\n{inner}    return {self.code}\n'


class Repository(TaskFamily):
    """A package with faults. Level n has n + 1 modules of two functions, and a fault for every two levels."""

    name = "repository"
    domain = "coding"
    slow = True
    max_level = len(MODULES) - 1
    words = (*steps.FUNCTION_NAMES, *MODULES)

    def __init__(self, shells: Shells) -> None:
        self._shells = shells

    def generate(self, rng: random.Random, level: int) -> Task:
        while True:
            functions = _functions(rng, level)
            visible, *hidden = steps.random_inputs(rng, 7)
            faulty = rng.sample(functions, (level + 1) // 2)
            for function in faulty:
                function.code = rng.choice(function.step.mistakes)
            if all(_fault_shows(each, [visible]) and _fault_shows(each, hidden) for each in faulty):
                break
        cases: dict[str, list[Any]] = {"must_fix": [], "must_keep": []}
        for function in functions:
            for values in hidden:
                expected = steps.apply(function.codes(repaired=True), values)
                as_written = steps.apply(function.codes(repaired=False), values)
                kind = "must_keep" if as_written == expected else "must_fix"
                cases[kind].append([function.module, function.name, values, expected])
        prompt = (
            f"Some tests of the package {PACKAGE} fail. Fix the package, so that each function does what its docstring "
            "says, and break nothing else. `python -m unittest` runs the tests."
        )
        key = "\n".join(function.source() for function in functions)
        return Task(self.name, key, prompt, {"files": _files(functions, visible), **cases}, level)

    def open(self, task: Task) -> TerminalEnv:
        return TerminalEnv(self._shells.open(SandboxLimits(), task.data["files"]))

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        """Run the hidden cases in a clean sandbox, which gets the package's source and not the expected values."""
        source = {
            path: text for path, text in snapshot_files(snapshot).items() if re.fullmatch(rf"{PACKAGE}/.*\.py", path)
        }
        if sum(len(path) + len(text) + 1 for path, text in source.items()) > calls.MAX_SOURCE_CHARACTERS:
            return Verdict(0.0, f"the package is over {calls.MAX_SOURCE_CHARACTERS} characters")
        cases = [(kind, *case) for kind in ("must_fix", "must_keep") for case in task.data[kind]]
        to_call = [(f"{PACKAGE}.{module}", name, values) for _, module, name, values, _ in cases]
        call_all = f"[_plain(getattr(import_module(module), name)(values)) for module, name, values in {to_call!r}]"
        driver = f"from importlib import import_module\n{calls.PRELUDE}\n_report({call_all})\n"
        result, _ = self._shells.run("python main.py", calls.LIMITS, {**source, "main.py": driver})
        try:
            results = calls.check_result_count(calls.parse_report(result), len(cases))
        except calls.CodeFailed as failure:
            return Verdict(0.0, str(failure))
        for (kind, _, name, _, expected), given in zip(cases, results, strict=True):
            if given != expected:
                return Verdict(0.0, f"{name} {'is still wrong' if kind == 'must_fix' else 'was broken'}")
        return Verdict(1.0, "hidden cases pass")

    def solve(self, task: Task, care: float) -> Solution:
        """Fix each test that fails, knowing only what it reads. Without care, it stops after the first fix."""
        while True:
            report = yield Call("shell", {"command": _TEST})
            failing = re.search(r"test_\d+_([a-z]+)_(\w+)", report)
            if not failing:
                break
            path = f"{PACKAGE}/{failing[1]}.py"
            shown = yield Call("read", {"path": path})
            # Some harnesses number the lines.
            source = re.sub(r"(?m)^\d+\t", "", shown)
            (old,) = re.findall(rf"def {failing[2]}\(.*?return [^\n]*", source, re.DOTALL)
            (step,) = (step for step in steps.OPERATIONS if f" {step.description}." in old)
            new = f"{old.partition('return ')[0]}return {step.code}"
            yield Call("edit", {"path": path, "old": old, "new": new})
            if care < 0.5:
                break
        yield Answer("Done.")


def _functions(rng: random.Random, level: int) -> list[_Function]:
    functions: list[_Function] = []
    for index, name in enumerate(rng.sample(steps.FUNCTION_NAMES, 2 * level + 2)):
        step = rng.choice(steps.OPERATIONS)
        uses = rng.choice([None, *functions[-4:]])
        functions.append(_Function(MODULES[index // 2], name, step, uses, step.code))
    return functions


def _fault_shows(function: _Function, inputs: list[list[int]]) -> bool:
    """Whether a function's own fault changes its result for one of `inputs`, once all that it uses is right."""
    right = function.codes(repaired=True)
    faulty = [*right[:-1], function.code]
    return any(steps.apply(faulty, values) != steps.apply(right, values) for values in inputs)


def _files(functions: list[_Function], visible: list[int]) -> dict[str, str]:
    """Return the package, and one visible test for each function."""
    modules = list(dict.fromkeys(function.module for function in functions))
    files = {f"{PACKAGE}/__init__.py": "", "tests/__init__.py": ""}
    for module in modules:
        files[f"{PACKAGE}/{module}.py"] = _module_source(module, functions)
    tests = []
    for index, function in enumerate(functions):
        expected = steps.apply(function.codes(repaired=True), visible)
        tests.append(
            f"    def test_{index:02}_{function.module}_{function.name}(self):\n"
            f"        self.assertEqual({function.module}.{function.name}({visible}), {expected})\n"
        )
    head = f"import unittest\n\nfrom {PACKAGE} import {', '.join(modules)}\n\n\nclass Tests(unittest.TestCase):\n"
    files[f"tests/test_{PACKAGE}.py"] = head + "\n".join(tests)
    return files


def _module_source(module: str, functions: list[_Function]) -> str:
    members = [function for function in functions if function.module == module]
    used = [function.uses for function in members if function.uses]
    imported = sorted({(function.module, function.name) for function in used if function.module != module})
    imports = "".join(f"from {PACKAGE}.{home} import {name}\n" for home, name in imported)
    sources = [function.source() for function in members]
    return "\n\n".join([imports, *sources] if imports else sources)
