"""Repair a package of several modules, with a shell and visible tests. Hidden cases judge it from outside."""

import random
import re
from dataclasses import dataclass
from typing import Any

from ninefold.envs.coding import calls, steps
from ninefold.envs.coding.terminal import TerminalEnv
from ninefold.envs.sandboxes.base import SandboxLimits, files_of
from ninefold.envs.sandboxes.shells import Shells
from ninefold.envs.types import Answer, Call, Snapshot, Solution, Task, TaskFamily, Verdict

PACKAGE = "series"
MODULES = ("basics", "cleaning", "windows", "scaling", "ranking", "reports", "exports")
_TEST = "python -m unittest -f 2>&1 | grep -E '^(FAIL:|ERROR:|OK)'"


@dataclass
class _Function:
    module: str
    name: str
    step: steps.ListOperation
    uses: "_Function | None"
    code: str

    def codes(self, *, repaired: bool) -> list[str]:
        return [*(self.uses.codes(repaired=repaired) if self.uses else ()), self.step.code if repaired else self.code]

    def source(self) -> str:
        first = f"Apply {self.uses.name}, then" if self.uses else "Take a list of integers and"
        inner = f"    xs = {self.uses.name}(xs)\n" if self.uses else ""
        return f'def {self.name}(xs):\n    """{first} {self.step.description}."""\n{inner}    return {self.code}\n'


class Repository(TaskFamily):
    """Level n has n + 1 modules of two functions, and a fault for every two levels."""

    name, domain, slow = "repository", "coding", True
    max_level = len(MODULES) - 1
    words = (*steps.NAMES, *MODULES)

    def __init__(self, shells: Shells) -> None:
        self._shells = shells

    def generate(self, rng: random.Random, level: int) -> Task:
        while True:
            functions, (visible, *hidden) = _functions(rng, level), steps.inputs(rng, 7)
            faulty = rng.sample(functions, (level + 1) // 2)
            for function in faulty:
                function.code = rng.choice(function.step.mistakes)
            if all(_shows(each, visible) and any(_shows(each, values) for values in hidden) for each in faulty):
                break
        cases: dict[str, list[Any]] = {"must_fix": [], "must_keep": []}
        for function in functions:
            for values in hidden:
                right, given = (steps.apply(function.codes(repaired=flag), values) for flag in (True, False))
                cases["must_keep" if right == given else "must_fix"].append(
                    [function.module, function.name, values, right]
                )
        prompt = (
            f"Some tests of the package {PACKAGE} fail. Fix the package, so that each function does what its docstring "
            "says, and break nothing else. `python -m unittest` runs the tests."
        )
        key = "\n".join(function.source() for function in functions)
        return Task(self.name, key, prompt, {"files": _files(functions, visible), **cases}, level)

    def open(self, task: Task) -> TerminalEnv:
        return TerminalEnv(self._shells.open(SandboxLimits(), task.data["files"]))

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        """Only the package's source is taken into a clean sandbox, and the expected values stay out of it."""
        source = {path: text for path, text in files_of(snapshot).items() if re.fullmatch(rf"{PACKAGE}/.*\.py", path)}
        if sum(len(path) + len(text) + 1 for path, text in source.items()) > calls.MAX_SOURCE_CHARACTERS:
            return Verdict(0.0, f"the package is over {calls.MAX_SOURCE_CHARACTERS} characters")
        cases = [(kind, *case) for kind in ("must_fix", "must_keep") for case in task.data[kind]]
        made = [(f"{PACKAGE}.{module}", name, values) for _, module, name, values, _ in cases]
        each = f"[_plain(getattr(import_module(module), name)(values)) for module, name, values in {made!r}]"
        driver = f"from importlib import import_module\n{calls.PRELUDE}\n_report({each})\n"
        result, _ = self._shells.run("python main.py", calls.LIMITS, {**source, "main.py": driver})
        try:
            results = calls.one_each(calls.reported(result), len(cases))
        except calls.Failed as failure:
            return Verdict(0.0, str(failure))
        for (kind, _, name, _, right), given in zip(cases, results, strict=True):
            if given != right:
                return Verdict(0.0, f"{name} {'is still wrong' if kind == 'must_fix' else 'was broken'}")
        return Verdict(1.0, "hidden cases pass")

    def solve(self, task: Task, care: float) -> Solution:
        """Knows only what it reads. Without care, it does not run the tests again after a fix."""
        while failing := re.search(r"test_\d+_([a-z]+)_(\w+)", (yield Call("shell", {"command": _TEST}))):
            path = f"{PACKAGE}/{failing[1]}.py"
            source = re.sub(r"(?m)^\d+\t", "", (yield Call("read", {"path": path})))
            (old,) = re.findall(rf"def {failing[2]}\(.*?return [^\n]*", source, re.DOTALL)
            (step,) = (step for step in steps.STEPS if f" {step.description}." in old)
            yield Call("edit", {"path": path, "old": old, "new": f"{old.partition('return ')[0]}return {step.code}"})
            if care < 0.5:
                break
        yield Answer("Done.")


def _functions(rng: random.Random, level: int) -> list[_Function]:
    functions: list[_Function] = []
    for index, name in enumerate(rng.sample(steps.NAMES, 2 * level + 2)):
        step, uses = rng.choice(steps.STEPS), rng.choice([None, *functions[-4:]])
        functions.append(_Function(MODULES[index // 2], name, step, uses, step.code))
    return functions


def _shows(function: _Function, values: list[int]) -> bool:
    """Whether its own fault changes its result, once all that it uses is right."""
    right = function.codes(repaired=True)
    return steps.apply([*right[:-1], function.code], values) != steps.apply(right, values)


def _files(functions: list[_Function], visible: list[int]) -> dict[str, str]:
    modules = list(dict.fromkeys(function.module for function in functions))
    files = {f"{PACKAGE}/__init__.py": "", "tests/__init__.py": ""}
    for module in modules:
        own = [function for function in functions if function.module == module]
        used = sorted({(f.uses.module, f.uses.name) for f in own if f.uses and f.uses.module != module})
        imports = "".join(f"from {PACKAGE}.{home} import {name}\n" for home, name in used)
        files[f"{PACKAGE}/{module}.py"] = "\n\n".join(filter(None, [imports, *(f.source() for f in own)]))
    tests = [
        f"    def test_{index:02}_{f.module}_{f.name}(self):\n"
        f"        self.assertEqual({f.module}.{f.name}({visible}), {steps.apply(f.codes(repaired=True), visible)})\n"
        for index, f in enumerate(functions)
    ]
    head = f"import unittest\n\nfrom {PACKAGE} import {', '.join(modules)}\n\n\nclass Tests(unittest.TestCase):\n"
    return files | {f"tests/test_{PACKAGE}.py": head + "\n".join(tests)}
