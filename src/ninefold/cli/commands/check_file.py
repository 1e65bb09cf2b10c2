"""`ninefold check file=FILE`: print what a file holds. It needs no model, so it starts quickly."""

import functools
import json
import logging
from dataclasses import dataclass, field, fields
from typing import Any

from ninefold.cli.launch import launch
from ninefold.core.settings import check_bounds
from ninefold.data.conversations.rows import is_conversation
from ninefold.data.reading.cells import Row
from ninefold.data.reading.columns import READ_BY_NAME
from ninefold.data.reading.reader import ReadConfig, RowReader
from ninefold.envs.catalog import build_families
from ninefold.envs.sandboxes.shells import SandboxConfig
from ninefold.envs.task_files import Families, TaskMaker, is_harbor, read_tasks
from ninefold.envs.types import Task
from ninefold.harnesses.conversations import Conversation, conversation_from_row
from ninefold.pipeline.tables import Table, count_repeats

_log = logging.getLogger(__name__)


@dataclass
class FileConfig:
    """The keys of `ninefold check` that reading a file needs."""

    file: str = ""
    """The file, folder or hub dataset to read."""
    data: ReadConfig = field(default_factory=ReadConfig)
    sandbox: SandboxConfig = field(default_factory=SandboxConfig)


class _NotTasks(Exception):
    """Ends the reading of a file as tasks."""


def main(words: list[str]) -> None:
    """Run the command."""
    launch("plain", FileConfig, lambda config: print_file(config.file, config.data, config.sandbox), words)


def print_file(source: str, config: ReadConfig, sandbox: SandboxConfig) -> None:
    """Print each task or conversation of a source as a line of JSON."""
    for item in read_file(source, config, sandbox):
        print(json.dumps(item, default=_shallow_dict))


def read_file(source: str, config: ReadConfig, sandbox: SandboxConfig) -> list[Any]:
    """Return the tasks or conversations of a source."""
    check_bounds({"data": config, "sandbox": sandbox})
    known = build_families(sandbox)
    reader = RowReader(config)
    if is_harbor(source):
        return read_tasks(source, known, reader)
    try:
        items = _by_layout(source, known, reader)
    except _NotTasks:
        items = dict(reader.numbered(source, conversation_from_row, quiet=False))
        _log.warning(
            "%s: most rows have no one answer to grade, so they are shown as conversations, for data.sft", source
        )
    reader.check_columns()
    count_repeats(Table("file", source, items), _identity)
    return list(items.values())


def _by_layout(source: str, known: Families, reader: RowReader) -> dict[int, Task | Conversation]:
    """Read each row as a task or as a conversation, whichever its columns say that it is."""
    make_task = TaskMaker(source, known, reader)
    # This takes a pass over the file, so it waits until a row fails as a task.
    mostly_replies = functools.cache(lambda: _is_mostly_replies(source, reader, make_task))

    def convert(row: Row) -> Task | Conversation:
        if is_conversation(row):
            make_task.unused.update(row.keys() - READ_BY_NAME)
            return conversation_from_row(row)
        try:
            return make_task(row)
        except ValueError:
            if mostly_replies():
                raise _NotTasks from None
            raise

    return dict(reader.numbered(source, convert, quiet=False, unused=make_task.unused))


def _is_mostly_replies(source: str, reader: RowReader, make_task: TaskMaker) -> bool:
    """Whether over half of the rows have a reply with no marked answer."""
    unmarked = [make_task.is_unmarked(row) for row in reader.scan(source)]
    return 2 * sum(unmarked) > len(unmarked)


def _identity(item: Task | Conversation) -> str | int:
    """What two rows share if one repeats the other."""
    return item.key if isinstance(item, Task) else hash(repr(item))


def _shallow_dict(instance: Any) -> dict[str, Any]:
    """A dataclass's fields. `asdict` copies deeply, which would be most of the time that a large file takes."""
    return {each.name: getattr(instance, each.name) for each in fields(instance)}
