"""Task files: question/answer rows, or whole tasks as `ninefold check file=` prints them."""

import math
from decimal import Decimal
from pathlib import Path
from typing import Any

from ninefold.envs.catalog import FAMILIES
from ninefold.envs.general.reasoning import question_task
from ninefold.envs.jsonl import read_rows
from ninefold.envs.types import Answer, Task, ToolError

_QUESTION_KEYS = ("question", "problem")
_ANSWER_KEYS = ("answer", "ground_truth", "solution")


def read_tasks(path: str | Path) -> list[Task]:
    return read_rows(path, task_from_row)


def task_from_row(row: dict[str, Any]) -> Task:
    if "env" in row and "data" in row:
        return _whole_task(row)
    return question_task(_text(row, _QUESTION_KEYS), _text(row, _ANSWER_KEYS))


def _text(row: dict[str, Any], keys: tuple[str, ...]) -> str:
    key = next((key for key in keys if key in row), None)
    if key is None:
        raise ValueError(f"needs a key named {' or '.join(keys)}; it has {', '.join(list(row)[:10]) or 'none'}")
    value = row[key]
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return format(Decimal(str(value)), "f")
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"`{key}` must be a number, or text that is not empty")
    return value


def _whole_task(row: dict[str, Any]) -> Task:
    if not isinstance(row["env"], str) or row["env"] not in FAMILIES:
        raise ValueError(f"`env` must be one of {', '.join(FAMILIES)}")
    if type(row.get("level", 1)) is not int:
        raise ValueError("`level` must be a whole number")
    task = Task(row["env"], _text(row, ("key", "prompt")), _text(row, ("prompt",)), row["data"], row.get("level", 1))
    try:
        _rehearse(task)
    except (LookupError, TypeError, AttributeError, ToolError) as error:
        raise ValueError(f"`data` does not fit a {task.env} task ({type(error).__name__}: {error})") from error
    return task


def _rehearse(task: Task) -> None:
    """Solving the task touches every part of its data."""
    family = FAMILIES[task.env]
    env, solution = family.open(task), family.solve(task, care=1.0)
    action = next(solution)
    while not isinstance(action, Answer):
        action = solution.send(env.call(action))
    env.submit(action.text)
    verdict = family.verify(task, env.snapshot())
    env.close()
    if verdict.score < 1:
        raise ValueError(f"the scripted solver fails this task: {verdict.reason}")
