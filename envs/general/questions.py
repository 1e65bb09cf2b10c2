"""A question task, from a file's question and its answer."""

import re

from ninefold.envs.general.answers import extract, grade
from ninefold.envs.general.reasoning import Reasoning
from ninefold.envs.types import Task, key_of

_CALCULATOR_NOTE = re.compile(r"<<[^<>]*=[^<>]*>>")


class Unmarked(ValueError):
    """A text that may be a good reply, but has no one answer to compare others with."""


def question_task(question: str, solution: str) -> Task:
    """`solution` is a bare answer, or worked steps that end in a marked one."""
    answer = extract(solution, marked_only=True)
    lines = [line for line in _CALCULATOR_NOTE.sub("", solution).splitlines() if line.strip()]
    if answer is None and len(lines) != 1:
        raise Unmarked("the answer must be one line, or end in `#### x`, `A: x`, `Answer: x` or `\\boxed{x}`")
    data = {"answer": answer or lines[0].strip(), "steps": lines[:-1]}
    if not (verdict := grade(f"Answer: {data['answer']}", str(data["answer"]))).passed:
        raise ValueError(f"its answer cannot be graded: {verdict.reason[:100]}")
    return Task(Reasoning.name, key_of(question), question, data)
