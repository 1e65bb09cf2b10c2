"""From a `verifiers` environment's rows to training and held-out tasks."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ninefold.data.keys import text_key
from ninefold.envs.sources import split_of
from ninefold.envs.types import Task, TaskLists

_POSITIONS = ("example_id", "idx")
"""The fields that say only where a row is in its data set."""
_MOST_ROWS_FOR_A_KEY = 10


def task_lists(env: str, listed: Mapping[str, list[dict[str, Any]]]) -> TaskLists:
    """Make the tasks of the rows that the host lists. Raises ValueError for a prompt that is not text.

    Tasks with one question have one key, so that they fall on one side of the split. But a game may open every task
    with the same words. Its tasks are told apart by their answers too, or failing that by all of their data.
    """
    train = [_task(env, entry) for entry in listed["train"]]
    held_out = [_task(env, entry) for entry in listed["held_out"]]
    # Many environments give one data set as both. It is then split as if it had been given once.
    if train and {_by_row(task) for task in train} <= {_by_row(task) for task in held_out}:
        train = held_out
        held_out = []
    rows = len({_by_row(task) for task in train + held_out})
    for key_of in (_by_question, _by_answer, _by_row):
        lists = TaskLists(*([replace(task, key=key_of(task)) for task in side] for side in (train, held_out)))
        keys = {task.key for task in (*lists.train, *lists.held_out)}
        if len(keys) * _MOST_ROWS_FOR_A_KEY >= rows and _tells_apart(lists, rows):
            break
    return lists


def _tells_apart(lists: TaskLists, rows: int) -> bool:
    """Whether these keys leave something on each side."""
    train = {task.key for task in lists.train}
    held_out = {task.key for task in lists.held_out}
    if not train:
        # Tasks that are only scored are all scored.
        return len(held_out) == rows
    return bool(train - held_out) if held_out else len({split_of(key) for key in train}) == 2


def _task(env: str, entry: Mapping[str, Any]) -> Task:
    messages = entry["messages"]
    if not isinstance(messages, list):
        messages = [{"role": "user", "content": messages}]
    # Few-shot examples come first, so the last user message is the question.
    texts = {message.get("role"): _text(message.get("content")) for message in messages}
    task = Task(env, "", texts.get("user", ""), {"answer": entry["answer"], "row": entry["row"]})
    return task.with_system(texts.get("system", ""))


def _text(content: Any) -> str:
    if not isinstance(content, list):
        return str(content or "")
    for part in content:
        if part.get("type") != "text":
            raise ValueError(f"a prompt holds {part.get('type')}, and the policy reads only text")
    return "\n".join(part["text"] for part in content)


def _by_question(task: Task) -> str:
    return text_key(task.prompt)


def _by_answer(task: Task) -> str:
    return _digest([text_key(task.prompt), task.data["answer"]])


def _by_row(task: Task) -> str:
    row = task.data["row"]
    # A Taskset's row is its data, with a note of where that came from.
    fields = row["data"] if row.keys() == {"type", "split", "data"} else row
    return _digest({name: value for name, value in fields.items() if name not in _POSITIONS})


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
