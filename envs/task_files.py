"""Task files: questions, briefs, functions, whole tasks as `ninefold check file=` prints them, or Harbor folders."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

from ninefold.core.errors import InputError, first_line
from ninefold.data.questions.prompts import system_of
from ninefold.data.reading.arrow import is_saved_dataset
from ninefold.data.reading.bad_rows import BadRow
from ninefold.data.reading.cells import Row, parse_nested, text_field
from ninefold.data.reading.columns import READ_BY_NAME
from ninefold.data.reading.reader import RowReader, locate_source
from ninefold.envs.agents.writing import writing_task
from ninefold.envs.catalog import FAMILIES
from ninefold.envs.coding.function_rows import coding_task
from ninefold.envs.coding.harbor.family import Harbor
from ninefold.envs.coding.harbor.folders import read_folder, task_folders
from ninefold.envs.coding.harbor.tricks import find_weakness
from ninefold.envs.general.loading.question_rows import QuestionRows
from ninefold.envs.general.loading.solutions import NoMarkedAnswer
from ninefold.envs.general.research import research_task
from ninefold.envs.sandboxes.base import SandboxError, SandboxMissing
from ninefold.envs.types import Task, TaskFamily, ToolError, Unjudgeable
from ninefold.envs.validate import validate_task

Families = Mapping[str, TaskFamily]
_ROWS_TO_TRY = 100
_GRADABLE_SHARE = 0.9
_log = logging.getLogger(__name__)


def read_tasks(
    source: str | Path, families: Families = FAMILIES, reader: RowReader | None = None, env: str | None = None
) -> list[Task]:
    """Read a source's tasks, in order."""
    return list(read_numbered_tasks(source, families, reader, env).values())


def read_numbered_tasks(
    source: str | Path,
    families: Families = FAMILIES,
    reader: RowReader | None = None,
    env: str | None = None,
    *,
    training: bool = True,
) -> dict[int, Task]:
    """Read a source's tasks, by their row numbers, which have gaps where bad rows are left out.

    If `env` is a user's, it reads the rows itself. Otherwise each row's columns tell what kind of task it is.
    Without `training`, a Harbor task whose tests can be fooled is named in a warning, and not refused.
    """
    reader = reader or RowReader()
    if is_harbor(source):
        return _harbor_tasks(source, families, reader, training)
    family = families.get(env or "")
    if family is not None and family.reads_rows:
        return dict(reader.numbered(source, family.read, every_column=True))
    make_task = TaskMaker(source, families, reader, training=training)
    return dict(reader.numbered(source, make_task, quiet=False, unused=make_task.unused))


def has_gradable_rows(source: str | Path, families: Families, reader: RowReader) -> bool:
    """Whether nearly all of a source's first rows are tasks that a built-in verifier can score."""
    if is_harbor(source):
        return True
    make_task = TaskMaker(source, families, reader)
    rows = list(itertools.islice(reader.scan(source), _ROWS_TO_TRY))
    gradable = 0
    for row in rows:
        with contextlib.suppress(ValueError):
            make_task(row)
            gradable += 1
    return gradable >= _GRADABLE_SHARE * len(rows)


def is_harbor(source: str | Path) -> bool:
    """Whether a source is a folder of Harbor tasks, as is any folder but a saved dataset."""
    path, split = locate_source(str(source))
    return path is not None and split is None and path.is_dir() and not is_saved_dataset(path)


class TaskMaker:
    """Makes the task of each row of one source, of the kind that the row's columns tell."""

    def __init__(self, source: str | Path, families: Families, reader: RowReader, *, training: bool = True) -> None:
        self._families = families
        self._reader = reader
        self._training = training
        # A relative path in a row starts from its file's folder.
        path, _ = locate_source(str(source))
        self._folder = (path or Path()).parent
        self._questions = QuestionRows(reader.config, lambda: reader.scan(source))
        self.unused = self._questions.unused
        """The columns that no use was made of, so far."""

    def __call__(self, row: Row) -> Task:
        task = self._other_than_question(row)
        if task:
            self.unused.update(row.keys() - READ_BY_NAME)
            return task.with_system(task.system or system_of(row))
        task = self._questions.task(row)
        if row.get("corpus"):
            return _validated(research_task(task, self._folder / text_field(row, "corpus")), self._families)
        return task

    def is_unmarked(self, row: Row) -> bool:
        """Whether the row is a question whose reply has no one answer."""
        try:
            self._questions.task(row)
        except ValueError as error:
            return isinstance(error, NoMarkedAnswer)
        return False

    def _other_than_question(self, row: Row) -> Task | None:
        if "env" in row and "data" in row:
            whole = _whole_task(row, self._families)
            if whole.env == Harbor.name:
                return _validated_harbor(whole, self._families, self._reader, self._training, whole.key[:60])
            return _validated(whole, self._families)
        task = coding_task(row)
        if task:
            # A row that only CPython can run is still a task. Its responses are reported when they cannot be judged.
            with contextlib.suppress(Unjudgeable):
                _validated(task, self._families)
            return task
        if row.get("brief") is not None:
            return _validated(_writing_task(row), self._families)
        return None


def task_from_row(row: Row, families: Families = FAMILIES) -> Task:
    """Make the task of a row that comes from no file."""
    return TaskMaker("", families, RowReader())(row)


def _harbor_tasks(source: str | Path, families: Families, reader: RowReader, training: bool) -> dict[int, Task]:
    folders = task_folders(Path(source))
    if not folders:
        raise InputError(
            f"{source}: a folder must be a Harbor task, with a task.toml, hold some, or be a saved dataset"
        )
    tasks = {}
    bad_rows = []
    for number, folder in enumerate(folders):
        try:
            tasks[number] = _validated_harbor(read_folder(folder), families, reader, training, str(folder))
        except SandboxMissing:
            raise
        except (ValueError, InputError) as error:
            bad_rows.append(BadRow(number, folder.name, str(error)))
    if bad_rows:
        reader.report(source, bad_rows, len(folders), str(folders[bad_rows[0].row]))
    return tasks


def _validated_harbor(task: Task, families: Families, reader: RowReader, training: bool, name: str) -> Task:
    """Return a Harbor task, once its solution has passed its tests and stand-ins have failed them."""
    family = families[task.env]
    if not isinstance(family, Harbor):
        # A user's verifier has taken the place of the tests.
        return _validated(task, families)
    with _row_errors(task):
        task = family.calibrated(task)
        validate_task(family, task)
        fault = find_weakness(family, task)
    # What training leaves out, evaluation must too, or the two would hold out different tasks.
    if fault and (training or reader.config.skip_bad_rows):
        raise ValueError(f"it cannot be trained on, as {fault}")
    if fault:
        _log.warning("%s: a pass may not be earned, and training would refuse it, as %s", name, fault)
    return task


def _writing_task(row: Row) -> Task:
    mentions = parse_nested(row.get("mentions")) or []
    if not isinstance(mentions, list) or not all(isinstance(phrase, str) for phrase in mentions):
        raise ValueError("`mentions` must be a list of texts")
    reference = text_field(row, "reference") if row.get("reference") else None
    return writing_task(text_field(row, "brief"), reference, mentions)


def _whole_task(row: Row, families: Families) -> Task:
    if not isinstance(row["env"], str) or row["env"] not in families:
        raise ValueError(f"`env` must be one of {', '.join(families)}")
    level = row.get("level", 1)
    if type(level) is not int and not (isinstance(level, str) and level.isdecimal()):
        raise ValueError("`level` must be a whole number")
    key = text_field(row, "key", "prompt")
    return Task(row["env"], key, text_field(row, "prompt"), parse_nested(row["data"]), int(level))


def _validated(task: Task, families: Families) -> Task:
    """Return a task, once it has been solved, which touches every part of its data."""
    with _row_errors(task):
        validate_task(families[task.env], task)
    return task


@contextlib.contextmanager
def _row_errors(task: Task) -> Iterator[None]:
    """Turn a row's fault into a ValueError. A sandbox's is not one, or its outage would leave good rows out."""
    try:
        yield
    except SandboxMissing:
        raise
    except SandboxError as error:
        raise SandboxMissing(f"sandbox: it does not start ({first_line(error)})") from error
    except (LookupError, TypeError, AttributeError, ToolError) as error:
        raise ValueError(f"`data` does not fit a {task.env} task ({type(error).__name__}: {error})") from error
