"""From a `verifiers` environment's rows to training and held-out tasks."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ninefold.data.keys import text_key
from ninefold.envs.types import Task, TaskLists

_POSITIONS = ("example_id", "idx")
"""The fields that say only where a row is in its data set."""
_ENOUGH_KEYS = 10
"""With this many different questions, a repeated one is a copy, and not a game's usual opening."""
_log = logging.getLogger(__name__)


def task_lists(env: str, listed: Mapping[str, list[dict[str, Any]]]) -> TaskLists:
    """Make the tasks of the rows that the host lists. Raises ValueError for a prompt that is not text.

    Tasks with one question have one key, so that they fall on one side of the split. But a game may open every task
    with the same words. Its tasks are told apart by their answers too, or failing that by all of their data.
    """
    train = [_task(env, entry) for entry in listed["train"]]
    held_out = [_task(env, entry) for entry in listed["held_out"]]
    key_of = _choose_key(train, held_out)
    if key_of is not _by_question and train:
        _log.warning("envs.%s: its tasks open alike, so one prompt may be both trained on and held out.", env)
    train = [replace(task, key=key_of(task)) for task in train]
    held_out = [replace(task, key=key_of(task)) for task in held_out]
    train_keys = {task.key for task in train}
    # Taking the held-out tasks out of training would leave none, so these come out of the held-out ones instead.
    # Where one data set is given as both, none is left there, and it is split as if it had been given once.
    if train_keys <= {task.key for task in held_out}:
        held_out = [task for task in held_out if task.key not in train_keys]
    return TaskLists(train, held_out)


def _choose_key(train: list[Task], held_out: list[Task]) -> Callable[[Task], str]:
    """Return the coarsest key that tells the tasks apart. Tasks that are only scored must all be told apart."""
    tasks = train + held_out
    rows = len(set(map(_by_row, tasks)))
    enough = min(rows, _ENOUGH_KEYS) if train else rows
    return next((key_of for key_of in (_by_question, _by_answer) if len(set(map(key_of, tasks))) >= enough), _by_row)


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
