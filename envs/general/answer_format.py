"""Telling the model how to give its answer, and writing a demonstration's answer that way."""

import re
from dataclasses import replace

from ninefold.envs.types import Task

DEFAULT = "End your reply with `Answer:` and the answer alone."
_QUESTION_ENVS = ("reasoning", "word_problem", "research", "gym")
# What a prompt that asks for each format says, and an answer in it.
_FORMATS = (
    (re.compile(r"\\boxed\b(?! *\{ *\\phantom)"), "\\boxed{{{}}}"),
    (re.compile(r"<answer>"), "<answer>{}</answer>"),
    (re.compile(r"[^\s#] *####"), "#### {}"),
    (re.compile(r"[\"'`]Answer:|\bform Answer:"), "Answer: {}"),
)


def with_answer_format(task: Task, instruction: str) -> Task:
    """A question with the instruction after it. Other tasks, and questions that ask for a format, stay as they are."""
    if task.env not in _QUESTION_ENVS or instruction in task.full_prompt or _asked_format(task.full_prompt):
        return task
    return replace(task, prompt=f"{task.prompt}\n{instruction}")


def final_reply(task: Task, answer: str) -> str:
    """The answer, in the format that the task's prompt asks for."""
    return (_asked_format(task.full_prompt) or "Answer: {}").format(answer)


def _asked_format(prompt: str) -> str | None:
    return next((template for asking, template in _FORMATS if asking.search(prompt)), None)
