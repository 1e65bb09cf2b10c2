"""Questions with one answer: generated chains of arithmetic, or rows of a question/answer file."""

import itertools
import operator
import random
import string
from typing import Any

from ninefold.envs.general.answer_format import final_reply
from ninefold.envs.general.answers import grade_task
from ninefold.envs.types import (
    Answer,
    Call,
    Environment,
    Snapshot,
    Solution,
    Task,
    TaskFamily,
    Tool,
    ToolError,
    Verdict,
)

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


class SingleTurnEnv(Environment):
    """No tools: the reply is the whole state."""

    tools: tuple[Tool, ...] = ()

    def __init__(self) -> None:
        self._reply = ""

    def call(self, call: Call) -> str:
        raise ToolError("this task has no tools")

    def submit(self, reply: str) -> None:
        self._reply = reply

    def snapshot(self) -> Snapshot:
        return {"reply": self._reply}

    def restore(self, snapshot: Snapshot) -> None:
        self._reply = snapshot["reply"]

    def close(self) -> None:
        pass


class Reasoning(TaskFamily):
    """Level n is a chain of n operations modulo 10."""

    name, domain, slow = "reasoning", "general", False
    max_level = 25
    words: tuple[str, ...] = ()

    def generate(self, rng: random.Random, level: int) -> Task:
        names = string.ascii_lowercase
        value = rng.randrange(10)
        lines, steps = [f"a = {value}"], []
        for before, name in itertools.pairwise(names[: level + 1]):
            symbol, operand = rng.choice(list(_OPERATIONS)), rng.randint(1, 9)
            value = _OPERATIONS[symbol](value, operand) % 10
            lines.append(f"{name} = {before} {symbol} {operand}")
            steps.append(f"{name} = {value}")
        prompt = f"Work modulo 10. Let {', '.join(lines)}. What is {names[level]}?"
        return Task(self.name, prompt, prompt, chain_data(value, steps), level)

    def has_bare_answer(self, task: Task | None = None) -> bool:
        return task is not None and not task.data["steps"]

    def open(self, task: Task) -> SingleTurnEnv:
        return SingleTurnEnv()

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        return grade_task(task, snapshot["reply"])

    def solve(self, task: Task, care: float) -> Solution:
        """Thinks through the task's steps. Of a generated chain it writes only the first, from none to all."""
        steps = task.data["steps"]
        if task.data.get("optional_steps"):
            thinking: str | None = "\n".join(steps[: int(care * (len(steps) + 1))])
        else:
            thinking = "\n".join(steps) or None
        yield Answer(final_reply(task, task.data["answer"]), thinking)


def chain_data(answer: int, steps: list[str]) -> dict[str, Any]:
    """A generated task's data. Its steps are small enough to be done unwritten."""
    return {"answer": str(answer), "steps": steps, "optional_steps": True}
