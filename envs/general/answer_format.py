"""Telling the model how to give its answer, and writing a demonstration's answer that way."""

import re
from dataclasses import replace

from ninefold.envs.types import Task

DEFAULT_INSTRUCTION = "End your reply with `Answer:` and the answer alone."
"""The instruction that follows a question, unless the config gives another."""
_QUESTION_ENVS = ("reasoning", "word_problem", "research", "gym", "visual")
# For each answer format: what a prompt that asks for it says, and a template for an answer.
_FORMATS = (
    (re.compile(r"\\boxed\b(?! *\{ *\\phantom)"), "\\boxed{{{}}}"),
    (re.compile(r"<answer>"), "<answer>{}</answer>"),
    (re.compile(r"[^\s#] *####"), "#### {}"),
    (re.compile(r"[\"'`]Answer:|\bform Answer:"), "Answer: {}"),
)


def with_answer_format(task: Task, instruction: str) -> Task:
    """Append the instruction to a question. Other tasks, and questions that ask for a format, stay as they are."""
    if task.env not in _QUESTION_ENVS or instruction in task.full_prompt or _requested_template(task.full_prompt):
        return task
    return replace(task, prompt=f"{task.prompt}\n{instruction}")


def final_reply(task: Task, answer: str) -> str:
    """Write an answer in the format that the task's prompt asks for."""
    template = _requested_template(task.full_prompt) or "Answer: {}"
    return template.format(answer)


def _requested_template(prompt: str) -> str | None:
    return next((template for request, template in _FORMATS if request.search(prompt)), None)
