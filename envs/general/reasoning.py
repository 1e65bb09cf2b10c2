"""Questions with one answer: generated chains of arithmetic, or rows of a question/answer file."""

import itertools
import operator
import random
import string
from typing import Any

from ninefold.envs.env import Env
from ninefold.envs.env_family import EnvFamily
from ninefold.envs.general.answer_format import final_reply
from ninefold.envs.general.grading.grader import grade_task
from ninefold.envs.types import Answer, Solution, Task, Verdict

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


class ReasoningEnv(Env):
    """A question that is answered in one reply. Level n is a chain of n operations modulo 10."""

    max_level = 25

    def generate(self, rng: random.Random, level: int) -> dict[str, Any]:
        names = string.ascii_lowercase
        value = rng.randrange(10)
        definitions = [f"a = {value}"]
        steps = []
        for previous, name in itertools.pairwise(names[: level + 1]):
            symbol = rng.choice(list(_OPERATIONS))
            operand = rng.randint(1, 9)
            value = _OPERATIONS[symbol](value, operand) % 10
            definitions.append(f"{name} = {previous} {symbol} {operand}")
            steps.append(f"{name} = {value}")
        prompt = f"Work modulo 10. Let {', '.join(definitions)}. What is {names[level]}?"
        return chain_task(prompt, prompt, value, steps)

    def verify(self, task: dict[str, Any], state: dict[str, Any]) -> Verdict:
        return grade_task(_question(task), state["reply"])

    def solve(self, task: dict[str, Any], care: float) -> Solution:
        """Think through the task's steps. Of a generated chain it writes only the first, from none to all."""
        steps = task["steps"]
        if task.get("optional_steps"):
            thinking: str | None = "\n".join(steps[: int(care * (len(steps) + 1))])
        else:
            thinking = "\n".join(steps) or None
        yield Answer(final_reply(_question(task), task["answer"]), thinking)


class Reasoning(EnvFamily):
    """The `reasoning` environment, to which the questions in a user's files belong too."""

    name = "reasoning"
    domain = "general"
    solves_by_quoting = True

    def __init__(self) -> None:
        super().__init__(ReasoningEnv())

    def has_bare_answer(self, task: Task | None = None) -> bool:
        return task is not None and not task.data["steps"]

    def listed_solutions(self, task: Task) -> list[str]:
        return ["\n".join([task.data["answer"], *task.data["steps"]])]


def chain_task(key: str, prompt: str, answer: int, steps: list[str]) -> dict[str, Any]:
    """Return a generated task, whose steps are small enough to be done without writing them down."""
    return {"task_key": key, "prompt": prompt, "answer": str(answer), "steps": steps, "optional_steps": True}


def _question(task: dict[str, Any]) -> Task:
    """The task in the form that the answer grader takes."""
    return Task(Reasoning.name, "", task["prompt"], task)
