"""The rows of a user's files, and an account of every one that is left out."""

import functools
import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from ninefold.core.disk import digest_files
from ninefold.data.keys import key_of
from ninefold.envs.general.corpus import documents
from ninefold.envs.sources import Split, split_of
from ninefold.envs.types import Task
from ninefold.harnesses.conversations import Conversation
from ninefold.pipeline.cache.fingerprint import default_of

T = TypeVar("T")
_ROWS_NAMED = 5
_log = logging.getLogger(__name__)


class Table(Generic[T]):
    def __init__(self, key: str, source: str, rows: Mapping[int, T]) -> None:
        """`key` is the setting that names `source`, and `rows` are by their numbers in it."""
        self.key, self.source, self._rows = key, source, rows
        self._left_out: set[int] = set()

    def __iter__(self) -> Iterator[T]:
        return (row for _, row in self.numbered())

    def __getitem__(self, number: int) -> T:
        return self._rows[number]

    def numbered(self) -> Iterator[tuple[int, T]]:
        return ((number, row) for number, row in self._rows.items() if number not in self._left_out)

    def leave_out(self, unwanted: Callable[[int, T], bool], reason: str) -> None:
        if numbers := [number for number, row in self.numbered() if unwanted(number, row)]:
            self._left_out.update(numbers)
            self.warn(numbers, f"{reason}, so left out")

    def warn(self, numbers: Sequence[int], fact: str) -> None:
        _log.warning("%s: %d of %d rows %s (%s)", self.source, len(numbers), self.size, fact, name_rows(numbers))

    @property
    def size(self) -> int:
        """How many rows were read, including those left out since."""
        return len(self._rows)

    def digest(self) -> str:
        """Of what was read, so that moving a file, or saving it another way, redoes nothing."""
        return _digest_rows(self)


class TaskTable(Table[Task]):
    def __init__(self, key: str, source: str, rows: Mapping[int, Task], whole: Split | None) -> None:
        """The `whole` table may be on one side. Otherwise each task's key decides."""
        super().__init__(key, source, rows)
        self._sides = {number: whole or split_of(task.key) for number, task in rows.items()}

    def side(self, split: Split) -> list[Task]:
        return [task for number, task in self.numbered() if self._sides[number] == split]

    def is_trained(self, number: int) -> bool:
        return self._sides[number] == "train"

    def digest(self) -> str:
        corpus = functools.cache(_digest_corpus)

        def portable(task: Task) -> Task:
            if task.env == "research" and "corpus" in task.data:
                return replace(task, data={**task.data, "corpus": corpus(task.data["corpus"])})
            return as_read(task)

        return _digest_rows(map(portable, self))


def as_read(task: Task) -> Task:
    """A task without what was learnt by trying it out on this machine."""
    if task.env != "harbor":
        return task
    return replace(task, data={key: value for key, value in task.data.items() if key != "reference"})


def _digest_corpus(folder: str) -> str:
    """A document's place in the folder is its title."""
    files = documents(Path(folder))
    return _digest_rows([digest_files(files), *(file.relative_to(folder).as_posix() for file in files)])


def _digest_rows(rows: Iterable[object]) -> str:
    total = hashlib.sha256()
    for row in rows:
        total.update(json.dumps(row, default=_set_fields).encode())
    return total.hexdigest()


def _set_fields(value: Any) -> Any:
    """A dataclass without the fields that are at their defaults, so that a new field changes no digest."""
    if not is_dataclass(value):
        return dict(value) if isinstance(value, Mapping) else repr(value)
    return {each.name: part for each in fields(value) if (part := getattr(value, each.name)) != default_of(each)}


def name_rows(numbers: Sequence[int]) -> str:
    """The first few row numbers, for a message."""
    more = ", ..." if len(numbers) > _ROWS_NAMED else ""
    return f"row {', '.join(map(str, numbers[:_ROWS_NAMED]))}{more}"


def count_repeats(table: Table[T], key: Callable[[T], object]) -> None:
    """They are kept: a repeated task falls on the same side of the split as its first."""
    first: dict[object, T] = {}
    repeats = [(number, row) for number, row in table.numbered() if first.setdefault(key(row), row) is not row]
    if repeats:
        table.warn([number for number, _ in repeats], "repeat an earlier one, and are kept")
    if differing := [number for number, row in repeats if _answer(row) != _answer(first[key(row)])]:
        table.warn(differing, "give a repeated question another answer")


def leave_out_overlap(tables: Iterable[TaskTable], conversations: Table[Conversation] | None) -> None:
    """Nothing trains on what any file holds out."""
    reason, held = "are also in the evaluation set", {task.key for table in tables for task in table.side("held_out")}
    for table in tables:
        table.leave_out(lambda number, task: task.key in held and table.is_trained(number), reason)  # noqa: B023
    if conversations:
        conversations.leave_out(lambda _, talk: key_of(talk.messages[0].text) in held, reason)


def _answer(row: object) -> object:
    return row.data.get("answer") if isinstance(row, Task) else None
