"""Task files: questions, briefs, functions, whole tasks as `ninefold check file=` prints them, or Harbor folders."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from ninefold.envs.agents.writing import writing_task
from ninefold.envs.catalog import FAMILIES
from ninefold.envs.coding.function_rows import coding_task
from ninefold.envs.coding.harbor_folders import read_folder, task_folders
from ninefold.envs.general.questions import question_task
from ninefold.envs.general.research import research_task
from ninefold.envs.reading.arrow import is_saved_dataset
from ninefold.envs.reading.rows import Reader, locate
from ninefold.envs.reading.values import Row, nested, text_field
from ninefold.envs.sandboxes.base import SandboxError
from ninefold.envs.shapes import answer_of, question_of, unpacked
from ninefold.envs.trial import rehearse
from ninefold.envs.types import Family, Task, ToolError, Unjudgeable, key_of
from ninefold.errors import InputError, first_line

Families = Mapping[str, Family]


def read_tasks(
    source: str | Path, families: Families = FAMILIES, reader: Reader | None = None, env: str | None = None
) -> list[Task]:
    """A source's tasks, in order."""
    return list(read_numbered_tasks(source, families, reader, env).values())


def read_numbered_tasks(
    source: str | Path, families: Families = FAMILIES, reader: Reader | None = None, env: str | None = None
) -> dict[int, Task]:
    """A source's tasks, by their row numbers.

    If `env` is a user's, it reads the rows itself. Otherwise each row's columns tell what kind of task it is.
    """
    if not is_harbor(source):
        own = getattr(families.get(env or ""), "read", None)
        return dict((reader or Reader()).numbered(source, own or task_maker(source, families), quiet=bool(own)))
    tasks = []
    for folder in task_folders(Path(source)):
        try:
            tasks.append(_rehearsed(read_folder(folder), families))
        except ValueError as error:
            raise InputError(f"{folder}: {error}") from error
    if not tasks:
        raise InputError(
            f"{source}: a folder must be a Harbor task, with a task.toml, hold some, or be a saved dataset"
        )
    return dict(enumerate(tasks))


def is_harbor(source: str | Path) -> bool:
    path, split = locate(str(source))
    return path is not None and split is None and path.is_dir() and not is_saved_dataset(path)


def task_maker(source: str | Path, families: Families) -> Callable[[Row], Task]:
    """A relative path in a row starts from its file's folder."""
    return functools.partial(task_from_row, families=families, folder=(locate(str(source))[0] or Path()).parent)


def task_from_row(row: Row, families: Families = FAMILIES, folder: Path = Path()) -> Task:
    if "env" in row and "data" in row:
        return _rehearsed(_whole_task(row, families), families)
    if task := coding_task(row):
        # A row that only CPython can run is still a task. Its responses are reported when they cannot be judged.
        with contextlib.suppress(Unjudgeable):
            _rehearsed(task, families)
        return task
    if row.get("brief") is not None:
        return _rehearsed(_writing_task(row), families)
    question, answer = question_of(row := unpacked(row)), answer_of(row)
    if row.get("corpus"):
        task = _rehearsed(research_task(question_task(question, answer), folder / text_field(row, "corpus")), families)
    else:
        task = question_task(question, answer)
    if row.get("system") or row.get("context"):
        return replace(task, key=key_of(question_of(row, system=False)))
    return task


def _writing_task(row: Row) -> Task:
    mentions = nested(row.get("mentions")) or []
    if not isinstance(mentions, list) or not all(isinstance(phrase, str) for phrase in mentions):
        raise ValueError("`mentions` must be a list of texts")
    reference = text_field(row, "reference") if row.get("reference") else None
    return writing_task(text_field(row, "brief"), reference, mentions)


def _whole_task(row: Row, families: Families) -> Task:
    if not isinstance(row["env"], str) or row["env"] not in families:
        raise ValueError(f"`env` must be one of {', '.join(families)}")
    if type(level := row.get("level", 1)) is not int and not (isinstance(level, str) and level.isdecimal()):
        raise ValueError("`level` must be a whole number")
    return Task(
        row["env"], text_field(row, "key", "prompt"), text_field(row, "prompt"), nested(row["data"]), int(level)
    )


def _rehearsed(task: Task, families: Families) -> Task:
    """Solving the task touches every part of its data."""
    try:
        rehearse(families[task.env], task)
    except SandboxError as error:
        raise ValueError(f"its sandbox does not start: {first_line(error)}") from error
    except (LookupError, TypeError, AttributeError, ToolError) as error:
        raise ValueError(f"`data` does not fit a {task.env} task ({type(error).__name__}: {error})") from error
    return task
