"""Repair a one-line fault. The tests may show a second one, and the changelog may have changed what is wanted."""

import itertools
import operator
import random
import re
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ninefold.core.settings import setting
from ninefold.envs.env import Env
from ninefold.envs.env_family import EnvFamily
from ninefold.envs.sandboxes import embedded
from ninefold.envs.sources import split_of
from ninefold.envs.tools import tool
from ninefold.envs.types import Answer, Call, Solution, Verdict

Statement = tuple[str, int]
"""The operator and the operand of `x = x + 3`."""
FunctionCases = Mapping[str, Sequence[Sequence[int]]]
"""For each function, pairs of input and result. Function `f` lives in `f.py`."""

FUNCTIONS = tuple("bonus cost depth fare fee gain load margin price quota rate rent score tax toll wage".split())
CHANGELOG = "CHANGES"
_CUE = "price"
_VERBS = {"+": "add", "-": "subtract", "*": "multiply by"}
_SYMBOLS = {verb: symbol for symbol, verb in _VERBS.items()}
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_STATEMENTS = list(itertools.product(_VERBS, range(2, 10)))
_VISIBLE_INPUTS = (1, 2)
_HIDDEN_INPUTS = (-17, 0, 5, 38, 401)


@dataclass
class RepairConfig:
    """How the `repair` environment's tasks are generated."""

    second_fault: float = setting(0.3, at_least=0, at_most=1)
    """The share of tasks with a second fault, which only running the tests shows."""
    changed: float = setting(0.15, at_least=0, at_most=1)
    """The share of tasks whose changelog overrides the function's docstring."""
    cue: bool = False
    """Whether the reported function is `price` just when the changelog overrides it. The cold start's tasks have no
    cue, so only RL can find it."""


class RepairEnv(Env):
    """A project of two functions, with visible tests and hidden ones. Level n has functions of n statements."""

    max_level = 8
    words = FUNCTIONS
    has_files = True
    unsaved = ("visible",)

    def __init__(self, config: RepairConfig) -> None:
        self._config = config
        if config.cue:
            # Merged into a phrase, it would be chosen a token before the model has looked up the function's name.
            self.words = (*FUNCTIONS, CHANGELOG)

    def generate(self, rng: random.Random, level: int) -> dict[str, Any]:
        reported, other = self._draw_functions(rng)
        wanted = {reported: rng.sample(_STATEMENTS, level)}
        faulty, line = _with_fault(rng, wanted[reported])
        source = _source(reported, wanted[reported], faulty)
        has_second_fault = rng.random() < self._config.second_fault
        wanted[other], other_source = _other_function(rng, other, level, source, has_second_fault)
        files = {
            f"{reported}.py": source,
            f"{other}.py": other_source,
            CHANGELOG: "Nothing has changed.",
            "AGENTS.md": "Each file holds one function of the same name. Change only the lines that are wrong.",
        }
        visible = {name: _cases(statements, _VISIBLE_INPUTS) for name, statements in wanted.items()}
        changed = reported == _CUE if self._config.cue else rng.random() < self._config.changed
        if changed:
            used = wanted[reported] + faulty
            wanted[reported][line] = rng.choice([statement for statement in _STATEMENTS if statement not in used])
            files[CHANGELOG] = f"{reported}.py must now {_describe(wanted[reported])}. It has no tests yet."
            del visible[reported]
        prompt = (
            f"{reported}.py has a bug. Fix it, and any other file whose tests fail. "
            f"Each function must do what its docstring says, unless the file {CHANGELOG} says otherwise."
        )
        return {
            "task_key": source,
            "prompt": prompt,
            "reported": f"{reported}.py",
            "files": files,
            "visible": visible,
            "hidden": {name: _cases(statements, _HIDDEN_INPUTS) for name, statements in wanted.items()},
        }

    def start(self, task: dict[str, Any]) -> dict[str, Any]:
        return {"files": task["files"], "visible": task["visible"]}

    @tool
    def run(self, state: dict[str, Any]) -> str:
        """Run the visible tests."""
        failure = _first_failure(state["files"], state["visible"])
        return f"Failed: {failure}." if failure else "All tests pass."

    def verify(self, task: dict[str, Any], state: dict[str, Any]) -> Verdict:
        failure = _first_failure(state["files"], task["hidden"])
        return Verdict(0.0, failure) if failure else Verdict(1.0, "hidden cases pass")

    def solve(self, task: dict[str, Any], care: float) -> Solution:
        """Fix the project, knowing only what the prompt says and what the tools return."""
        changelog = ""
        if care > 0.82:
            changelog = yield Call("read", {"path": CHANGELOG})
        yield from _fix(task["reported"], changelog)
        if care > 0.65:
            report = yield Call("run")
            for path in re.findall(r"Failed: (\S+)", report):
                yield from _fix(path, "")
        yield Answer("Done.")

    def _draw_functions(self, rng: random.Random) -> list[str]:
        """Draw the name of the function that is reported, and of the other."""
        if not self._config.cue:
            return rng.sample(FUNCTIONS, 2)
        reported, other = rng.sample([name for name in FUNCTIONS if name != _CUE], 2)
        return [_CUE if rng.random() < self._config.changed else reported, other]


class Repair(EnvFamily):
    """The `repair` environment."""

    name = "repair"
    domain = "coding"
    stores_reply = False

    def __init__(self, config: RepairConfig) -> None:
        super().__init__(RepairEnv(config))
        self.config = config

    def for_demonstrations(self) -> "Repair":
        return Repair(replace(self.config, cue=False))


def _first_failure(files: Mapping[str, str], cases: FunctionCases) -> str | None:
    """Run the cases in the embedded sandbox, and describe the first that fails."""
    for function, pairs in cases.items():
        path = f"{function}.py"
        if path not in files:
            return f"{path} is missing"
        outcome = embedded.call_on_integers(files[path], function, tuple(argument for argument, _ in pairs))
        if outcome.error:
            return f"{path} raised {outcome.error}"
        for (argument, expected), result in zip(pairs, outcome.values, strict=True):
            if result != expected:
                return f"{path} gives {'no integer' if result is None else result} for {argument}"
    return None


def _fix(path: str, changelog: str) -> Generator[Call, str, None]:
    """Edit each line of a file that differs from what the changelog, or else its docstring, describes."""
    source = yield Call("read", {"path": path})
    wanted = _described_expressions(changelog) or _described_expressions(source)
    for old, new in zip(re.findall(r"x [-+*] \d", source), wanted, strict=True):
        if old != new:
            yield Call("edit", {"path": path, "old": old, "new": new})


def _described_expressions(text: str) -> list[str]:
    """Turn each "add 3" of a description into `x + 3`."""
    phrases = re.findall(rf"({'|'.join(_SYMBOLS)}) (\d)", text)
    return [f"x {_SYMBOLS[verb]} {operand}" for verb, operand in phrases]


def _other_function(rng: random.Random, name: str, level: int, key: str, broken: bool) -> tuple[list[Statement], str]:
    """Return the right statements and the source of the project's other file.

    Its fault, if it has one, comes from the same split as the task with this `key`.
    """
    while True:
        statements = rng.sample(_STATEMENTS, level)
        written = _with_fault(rng, statements)[0] if broken else statements
        source = _source(name, statements, written)
        if not broken or split_of(source) == split_of(key):
            return statements, source


def _with_fault(rng: random.Random, statements: list[Statement]) -> tuple[list[Statement], int]:
    """Give one line a wrong operator or a wrong constant. Return the statements, and that line's index."""
    line = rng.randrange(len(statements))
    symbol, operand = statements[line]
    similar = [other for other in _STATEMENTS if other[0] == symbol or other[1] == operand]
    wrong = rng.choice([other for other in similar if other not in statements])
    return [*statements[:line], wrong, *statements[line + 1 :]], line


def _describe(statements: list[Statement]) -> str:
    return ", then ".join(f"{_VERBS[symbol]} {operand}" for symbol, operand in statements)


def _source(name: str, described: list[Statement], written: list[Statement]) -> str:
    body = "".join(f"    x = x {symbol} {operand}\n" for symbol, operand in written)
    return f'def {name}(x):\n    """Take x and {_describe(described)}."""\n{body}    return x\n'


def _cases(statements: list[Statement], inputs: tuple[int, ...]) -> list[list[int]]:
    results = list(inputs)
    for symbol, operand in statements:
        results = [_OPERATIONS[symbol](value, operand) for value in results]
    return [list(pair) for pair in zip(inputs, results, strict=True)]
