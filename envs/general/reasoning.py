"""Questions with one answer: generated chains of arithmetic, or rows of a question/answer file."""

import itertools
import operator
import random
import string
from dataclasses import dataclass
from typing import Any

from ninefold.core.settings import setting
from ninefold.envs.env import Env
from ninefold.envs.env_family import EnvFamily
from ninefold.envs.general.answer_format import final_reply
from ninefold.envs.general.grading.grader import grade_task
from ninefold.envs.types import Answer, Solution, Task, Verdict

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_NAMES = string.ascii_lowercase


@dataclass
class ReasoningConfig:
    """How the `reasoning` environment's chains are generated."""

    modulus: int = setting(10, at_least=2, at_most=10)
    """What the arithmetic is modulo. A small model learns the tables of a smaller one sooner."""
    length: int | None = setting(None, at_least=1, at_most=25)
    """With a number, every chain has at least so many operations, and level n asks for its nth result. Its names
    start at any of its letters, and go round. So a low level shows all that a high one needs, but for going on."""


class ReasoningEnv(Env):
    """A question that is answered in one reply. Level n is a chain of n operations in modular arithmetic."""

    max_level = 25

    def __init__(self, config: ReasoningConfig | None = None) -> None:
        self._config = config or ReasoningConfig()

    def generate(self, rng: random.Random, level: int) -> dict[str, Any]:
        modulus = self._config.modulus
        length = max(level, self._config.length or 0)
        start = rng.randrange(modulus)
        operations = [(rng.choice(list(_OPERATIONS)), rng.randint(1, modulus - 1)) for _ in range(length)]
        first = rng.randint(0, length) if self._config.length else 0
        names = _NAMES[first : length + 1] + _NAMES[:first]
        value = start
        steps = []
        for name, (symbol, operand) in zip(names[1:], operations[:level], strict=False):
            value = _OPERATIONS[symbol](value, operand) % modulus
            steps.append(f"{name} = {value}")
        # The key has only what decides the answer, so that no chain is both trained on and held out.
        key = self._prompt(_NAMES, start, operations[:level], level)
        return chain_task(key, self._prompt(names, start, operations, level), value, steps)

    def _prompt(self, names: str, start: int, operations: list[tuple[str, int]], asked: int) -> str:
        definitions = [f"{names[0]} = {start}"]
        for (previous, name), (symbol, operand) in zip(itertools.pairwise(names), operations, strict=False):
            definitions.append(f"{name} = {previous} {symbol} {operand}")
        return f"Work modulo {self._config.modulus}. Let {', '.join(definitions)}. What is {names[asked]}?"

    def verify(self, task: dict[str, Any], state: dict[str, Any]) -> Verdict:
        return grade_task(as_question(task), state["reply"])

    def solve(self, task: dict[str, Any], care: float) -> Solution:
        """Think through the task's steps. Of a generated chain it writes only the first, from none to all."""
        steps = task["steps"]
        if task.get("optional_steps"):
            thinking: str | None = "\n".join(steps[: int(care * (len(steps) + 1))])
        else:
            thinking = "\n".join(steps) or None
        yield Answer(final_reply(as_question(task), task["answer"]), thinking)


class Reasoning(EnvFamily):
    """The `reasoning` environment, to which the questions in a user's files belong too."""

    name = "reasoning"
    domain = "general"
    solves_by_quoting = True

    def __init__(self, config: ReasoningConfig | None = None) -> None:
        self.config = config or ReasoningConfig()
        super().__init__(ReasoningEnv(self.config))

    def has_bare_answer(self, task: Task | None = None) -> bool:
        return task is not None and not task.data["steps"]

    def listed_solutions(self, task: Task) -> list[str]:
        return ["\n".join([task.data["answer"], *task.data["steps"]])]


def chain_task(key: str, prompt: str, answer: int, steps: list[str]) -> dict[str, Any]:
    """Return a generated task, whose steps are small enough to be done without writing them down."""
    return {"task_key": key, "prompt": prompt, "answer": str(answer), "steps": steps, "optional_steps": True}


def as_question(task: dict[str, Any]) -> Task:
    """Return an `Env`'s task in the form that the answer grader takes."""
    return Task(Reasoning.name, "", task["prompt"], task)
