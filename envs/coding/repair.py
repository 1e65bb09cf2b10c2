"""Repair a one-line fault. The tests may show a second one, and the changelog may have changed what is wanted."""

import itertools
import operator
import random
import re
from collections.abc import Generator
from dataclasses import dataclass

from ninefold.core.settings import setting
from ninefold.envs.coding.project import Project, first_failure
from ninefold.envs.sources import split_of
from ninefold.envs.types import Answer, Call, Snapshot, Solution, Task, TaskFamily, Verdict

Step = tuple[str, int]

FUNCTIONS = tuple("bonus cost depth fare fee gain load margin price quota rate rent score tax toll wage".split())
CHANGELOG = "CHANGES"
_VERBS = {"+": "add", "-": "subtract", "*": "multiply by"}
_SYMBOLS = {verb: symbol for symbol, verb in _VERBS.items()}
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_STEPS = list(itertools.product(_VERBS, range(2, 10)))
_VISIBLE_INPUTS = (1, 2)


@dataclass
class RepairConfig:
    second_fault: float = setting(0.3, least=0, most=1)
    """The share of projects with a fault that only the tests show."""
    changed: float = setting(0.15, least=0, most=1)
    """The share whose changelog overrides the docstring."""


class Repair(TaskFamily):
    """Level n has functions of n statements."""

    name, domain, slow = "repair", "coding", False
    max_level = 8
    words = FUNCTIONS

    def __init__(self, config: RepairConfig) -> None:
        self.config = config

    def generate(self, rng: random.Random, level: int) -> Task:
        reported, other = rng.sample(FUNCTIONS, 2)
        wanted = {reported: rng.sample(_STEPS, level)}
        faulty, line = _with_fault(rng, wanted[reported])
        key = _source(reported, wanted[reported], faulty)
        wanted[other], neighbour = _neighbour(rng, other, level, key, rng.random() < self.config.second_fault)
        files = {f"{reported}.py": key, f"{other}.py": neighbour, CHANGELOG: "Nothing has changed."}
        files["AGENTS.md"] = "Each file holds one function of the same name. Change only the lines that are wrong."
        visible = {name: _cases(steps, _VISIBLE_INPUTS) for name, steps in wanted.items()}
        if rng.random() < self.config.changed:
            wanted[reported][line] = rng.choice([s for s in _STEPS if s not in wanted[reported] + faulty])
            files[CHANGELOG] = f"{reported}.py must now {_describe(wanted[reported])}. It has no tests yet."
            del visible[reported]
        inputs = (-17, 0, 5, 38, 401)
        hidden = {name: _cases(steps, inputs) for name, steps in wanted.items()}
        prompt = (
            f"{reported}.py has a bug. Fix it, and any other file whose tests fail. "
            f"Each function must do what its docstring says, unless the file {CHANGELOG} says otherwise."
        )
        data = {"reported": f"{reported}.py", "files": files, "visible": visible, "hidden": hidden}
        return Task(self.name, key, prompt, data, level)

    def open(self, task: Task) -> Project:
        return Project(task.data["files"], task.data["visible"])

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        failure = first_failure(snapshot["files"], task.data["hidden"])
        return Verdict(0.0, failure) if failure else Verdict(1.0, "hidden cases pass")

    def solve(self, task: Task, care: float) -> Solution:
        """Knows only what the prompt says and what it reads."""
        change = (yield Call("read", {"path": CHANGELOG})) if care > 0.82 else ""
        yield from _fix(task.data["reported"], change)
        if care > 0.65:
            for path in re.findall(r"Failed: (\S+)", (yield Call("run"))):
                yield from _fix(path, "")
        yield Answer("Done.")


def _fix(path: str, change: str) -> Generator[Call, str, None]:
    source = yield Call("read", {"path": path})
    wanted = _read_description(change) or _read_description(source)
    for old, new in zip(re.findall(r"x [-+*] \d", source), wanted, strict=True):
        if old != new:
            yield Call("edit", {"path": path, "old": old, "new": new})


def _read_description(text: str) -> list[str]:
    return [f"x {_SYMBOLS[verb]} {operand}" for verb, operand in re.findall(rf"({'|'.join(_SYMBOLS)}) (\d)", text)]


def _neighbour(rng: random.Random, name: str, level: int, key: str, broken: bool) -> tuple[list[Step], str]:
    """The project's other file. Its fault, if it has one, comes from the same split as the reported fault."""
    while True:
        steps = rng.sample(_STEPS, level)
        source = _source(name, steps, _with_fault(rng, steps)[0] if broken else steps)
        if not broken or split_of(source) == split_of(key):
            return steps, source


def _with_fault(rng: random.Random, steps: list[Step]) -> tuple[list[Step], int]:
    """One line gets a wrong operator or a wrong constant."""
    line = rng.randrange(len(steps))
    symbol, operand = steps[line]
    wrong = rng.choice([step for step in _STEPS if step not in steps and (step[0] == symbol or step[1] == operand)])
    return [*steps[:line], wrong, *steps[line + 1 :]], line


def _describe(steps: list[Step]) -> str:
    return ", then ".join(f"{_VERBS[symbol]} {operand}" for symbol, operand in steps)


def _source(name: str, described: list[Step], written: list[Step]) -> str:
    body = "".join(f"    x = x {symbol} {operand}\n" for symbol, operand in written)
    return f'def {name}(x):\n    """Take x and {_describe(described)}."""\n{body}    return x\n'


def _cases(steps: list[Step], inputs: tuple[int, ...]) -> list[list[int]]:
    results = list(inputs)
    for symbol, operand in steps:
        results = [_OPERATIONS[symbol](value, operand) for value in results]
    return [list(pair) for pair in zip(inputs, results, strict=True)]
