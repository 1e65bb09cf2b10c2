"""Task files: questions, briefs, functions, whole tasks as `ninefold check file=` prints them, or Harbor folders."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ninefold.envs.agents.writing import writing_task
from ninefold.envs.catalog import FAMILIES
from ninefold.envs.coding.function_rows import from_humaneval, from_mbpp
from ninefold.envs.coding.harbor_folders import read_folder, task_folders
from ninefold.envs.general.reasoning import question_task
from ninefold.envs.general.research import research_task
from ninefold.envs.jsonl import read_rows, text_field
from ninefold.envs.sandboxes.base import SandboxError
from ninefold.envs.types import Answer, Family, Task, ToolError, Unjudgeable
from ninefold.errors import InputError, first_line

Families = Mapping[str, Family]


def read_tasks(path: str | Path, families: Families = FAMILIES) -> list[Task]:
    if not Path(path).is_dir():
        return read_rows(path, lambda row: task_from_row(row, families, Path(path).parent))
    tasks = []
    for folder in task_folders(Path(path)):
        try:
            tasks.append(_rehearsed(read_folder(folder), families))
        except ValueError as error:
            raise InputError(f"{folder}: {error}") from error
    if not tasks:
        raise InputError(f"{path}: a folder must be a Harbor task, with a task.toml, or hold some")
    return tasks


def task_from_row(row: dict[str, Any], families: Families = FAMILIES, folder: Path = Path()) -> Task:
    """A relative path in the row starts from `folder`."""
    if "env" in row and "data" in row:
        return _rehearsed(_whole_task(row), families)
    if "entry_point" in row or "test_list" in row:
        # A row that only CPython can run is still a task. Its responses are reported when they cannot be judged.
        task = from_humaneval(row) if "entry_point" in row else from_mbpp(row)
        with contextlib.suppress(Unjudgeable):
            _rehearsed(task, families)
        return task
    if "brief" in row:
        return _rehearsed(_writing_task(row), families)
    question, answer = text_field(row, "question", "problem"), text_field(row, "answer", "ground_truth", "solution")
    if row.get("corpus"):
        return _rehearsed(research_task(question, answer, folder / text_field(row, "corpus")), families)
    if row.get("context"):
        question = f"{text_field(row, 'context')}\n\n{question}\nEnd with `Answer:` and the answer alone."
    return question_task(question, answer)


def _writing_task(row: dict[str, Any]) -> Task:
    mentions = row.get("mentions") or []
    if not isinstance(mentions, list) or not all(isinstance(phrase, str) for phrase in mentions):
        raise ValueError("`mentions` must be a list of texts")
    reference = text_field(row, "reference") if row.get("reference") else None
    return writing_task(text_field(row, "brief"), reference, mentions)


def _whole_task(row: dict[str, Any]) -> Task:
    if not isinstance(row["env"], str) or row["env"] not in FAMILIES:
        raise ValueError(f"`env` must be one of {', '.join(FAMILIES)}")
    if type(row.get("level", 1)) is not int:
        raise ValueError("`level` must be a whole number")
    return Task(
        row["env"], text_field(row, "key", "prompt"), text_field(row, "prompt"), row["data"], row.get("level", 1)
    )


def _rehearsed(task: Task, families: Families) -> Task:
    """Solving the task touches every part of its data."""
    family = families[task.env]
    try:
        with contextlib.closing(family.open(task)) as env:
            idle, solution = env.snapshot(), family.solve(task, care=1.0)
            action = next(solution)
            while not isinstance(action, Answer):
                action = solution.send(env.call(action))
            env.submit(action.text)
            if not (verdict := family.verify(task, env.snapshot())).passed:
                raise ValueError(f"its own solution fails this task: {verdict.reason}")
        if family.verify(task, idle).passed:
            raise ValueError("doing nothing passes this task")
    except SandboxError as error:
        raise ValueError(f"its sandbox does not start: {first_line(error)}") from error
    except (LookupError, TypeError, AttributeError, ToolError) as error:
        raise ValueError(f"`data` does not fit a {task.env} task ({type(error).__name__}: {error})") from error
    return task
