"""The rows of a user's files, and an account of every one that is left out."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, Generic, TypeVar

from ninefold.data.keys import text_key
from ninefold.envs.sources import Split, is_for_validation, split_of
from ninefold.envs.types import Task, TaskFamily
from ninefold.harnesses.conversations import Conversation
from ninefold.pipeline.cache.fingerprint import default_of

T = TypeVar("T")
_ROWS_NAMED = 5
_log = logging.getLogger(__name__)


class Table(Generic[T]):
    """The rows of one file. Iterating skips those that have been left out."""

    def __init__(self, key: str, source: str, rows: Mapping[int, T]) -> None:
        """`key` is the setting that names `source`, and `rows` are by their numbers in it."""
        self.key = key
        self.source = source
        self._rows = rows
        self._left_out: set[int] = set()

    def __iter__(self) -> Iterator[T]:
        return (row for _, row in self.numbered())

    def __getitem__(self, number: int) -> T:
        return self._rows[number]

    def numbered(self) -> Iterator[tuple[int, T]]:
        """Yield each row that is left, with its number."""
        return ((number, row) for number, row in self._rows.items() if number not in self._left_out)

    def leave_out(self, unwanted: Callable[[int, T], bool], reason: str) -> None:
        """Leave out the `unwanted` rows, with a warning. `reason` completes "3 of 10 rows ..."."""
        numbers = [number for number, row in self.numbered() if unwanted(number, row)]
        if numbers:
            self._left_out.update(numbers)
            self.warn(numbers, f"{reason}, so left out")

    def warn(self, numbers: Sequence[int], fact: str) -> None:
        """Log a fact about some of the rows."""
        _log.warning("%s: %d of %d rows %s (%s)", self.source, len(numbers), self.size, fact, name_rows(numbers))

    @property
    def size(self) -> int:
        """How many rows were read, including those left out since."""
        return len(self._rows)

    def digest(self) -> str:
        """Hash the rows as they were read, so that moving a file, or saving it another way, redoes nothing."""
        return _digest_rows(self)


class TaskTable(Table[Task]):
    """The tasks of one file, each in the training or the held-out split."""

    def __init__(
        self, key: str, source: str, rows: Mapping[int, Task], whole: Split | None, families: Mapping[str, TaskFamily]
    ) -> None:
        """`whole` puts the whole table in one split. Otherwise each task's key decides."""
        super().__init__(key, source, rows)
        self._splits = {number: whole or split_of(task.key) for number, task in rows.items()}
        self._families = families

    def side(self, split: Split) -> list[Task]:
        """Return the tasks of one split."""
        return [task for number, task in self.numbered() if self._splits[number] == split]

    def is_trained(self, number: int) -> bool:
        return self._splits[number] == "train"

    def digest(self) -> str:
        return _digest_rows(self._families[task.env].portable(task) for task in self)


def _digest_rows(rows: Iterable[object]) -> str:
    total = hashlib.sha256()
    for row in rows:
        total.update(json.dumps(row, default=_set_fields).encode())
    return total.hexdigest()


def _set_fields(value: Any) -> Any:
    """Return a dataclass without the fields that are at their defaults, so that a new field changes no digest."""
    if not is_dataclass(value):
        return dict(value) if isinstance(value, Mapping) else repr(value)
    changed = [field.name for field in fields(value) if getattr(value, field.name) != default_of(field)]
    return {name: getattr(value, name) for name in changed}


def name_rows(numbers: Sequence[int]) -> str:
    """Write out the first few row numbers, for a message."""
    more = ", ..." if len(numbers) > _ROWS_NAMED else ""
    return f"row {', '.join(map(str, numbers[:_ROWS_NAMED]))}{more}"


def count_repeats(table: Table[T], key: Callable[[T], object]) -> None:
    """Warn of rows with the same key as an earlier one. They are kept, and fall in the same split as the first."""
    first: dict[object, T] = {}
    repeats = []
    differing = []
    for number, row in table.numbered():
        original = first.setdefault(key(row), row)
        if original is not row:
            repeats.append(number)
            if _answer(row) != _answer(original):
                differing.append(number)
    if repeats:
        table.warn(repeats, "repeat an earlier one, and are kept")
    if differing:
        table.warn(differing, "give a repeated question another answer")


def leave_out_overlap(
    tables: Sequence[TaskTable], conversations: Table[Conversation] | None, has_validation: bool = False
) -> None:
    """Leave out of training whatever any file holds out, or sets aside for validation."""
    reason = "are also in the evaluation set"
    held_out = {task.key for table in tables for task in table.side("held_out")}
    for table in tables:
        table.leave_out(lambda number, task: task.key in held_out and table.is_trained(number), reason)  # noqa: B023
    if has_validation:
        held_out |= {task.key for table in tables for task in table.side("train") if is_for_validation(task.key)}
    if conversations:
        conversations.leave_out(lambda _, conversation: text_key(conversation.messages[0].text) in held_out, reason)


def _answer(row: object) -> object:
    return row.data.get("answer") if isinstance(row, Task) else None
