"""Grading ready-made responses with the verifiers that training uses."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ninefold.envs.catalog import FAMILIES
from ninefold.envs.jsonl import read_rows
from ninefold.envs.task_files import read_tasks
from ninefold.envs.types import Snapshot, Task
from ninefold.errors import InputError


@dataclass
class ScoreConfig:
    tasks: str | None = None
    responses: str | None = None


def score_responses(config: ScoreConfig) -> Iterator[dict[str, Any]]:
    if config.tasks is None or config.responses is None:
        raise InputError(f"{'responses' if config.tasks else 'tasks'}: name a JSON Lines file")
    tasks = read_tasks(config.tasks)

    def read(row: dict[str, Any]) -> tuple[int, Snapshot]:
        index, response = row.get("task"), row.get("response")
        if type(index) is not int or not 0 <= index < len(tasks):
            raise ValueError(f"`task` must be a row number from 0 to {len(tasks) - 1}")
        if not isinstance(response, str):
            raise ValueError("`response` must be text")
        return index, _final_state(tasks[index], response)

    for index, state in read_rows(config.responses, read):
        verdict = FAMILIES[tasks[index].env].verify(tasks[index], state)
        yield {"task": index, "reward": verdict.score, "reason": verdict.reason}


def _final_state(task: Task, response: str) -> Snapshot:
    if task.env == "relay":
        raise ValueError("a relay task is judged on what the agent did, which a response cannot show")
    with contextlib.closing(FAMILIES[task.env].open(task)) as env:
        env.submit(response)
        state = env.snapshot()
    if task.env == "repair":
        state["files"][task.data["reported"]] = response
    return state
