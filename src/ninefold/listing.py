"""What a file holds, for `ninefold check file=`. It needs no model, so it starts quickly."""

import json
import logging
from dataclasses import dataclass, field, fields
from typing import Any

from ninefold.envs.catalog import families
from ninefold.envs.conversation_rows import is_conversation
from ninefold.envs.general.questions import Unmarked
from ninefold.envs.reading.rows import ReadConfig, Reader
from ninefold.envs.sandboxes.shells import SandboxConfig
from ninefold.envs.task_files import is_harbor, read_tasks, task_maker
from ninefold.envs.types import Task
from ninefold.errors import InputError
from ninefold.harnesses.conversations import Conversation, conversation_from_row
from ninefold.settings import check_bounds
from ninefold.tables import Table, count_repeats

_log = logging.getLogger(__name__)


@dataclass
class FileConfig:
    file: str = ""
    data: ReadConfig = field(default_factory=ReadConfig)
    sandbox: SandboxConfig = field(default_factory=SandboxConfig)


def read_file(source: str, config: ReadConfig, sandbox: SandboxConfig) -> list[Any]:
    check_bounds({"data": config, "sandbox": sandbox})
    known, reader = families(sandbox), Reader(config)
    if is_harbor(source):
        return read_tasks(source, known)
    task, items = task_maker(source, known), list[Task | Conversation]()
    try:
        items += reader.read(source, lambda r: conversation_from_row(r) if is_conversation(r) else task(r), quiet=False)
    except InputError as error:
        if not isinstance(error.__cause__, Unmarked):
            raise
        items[:] = reader.read(source, conversation_from_row)
        _log.warning("%s. So these are shown as conversations, for data.sft.", error)
    reader.check_columns()
    table = Table("file", source, dict(enumerate(items)))
    count_repeats(table, lambda item: item.key if isinstance(item, Task) else hash(repr(item)))
    return items


def print_file(config: Any) -> None:
    for item in read_file(config.file, config.data, config.sandbox):
        # `asdict` copies deeply, which is most of the time that a large file takes.
        print(json.dumps(item, default=lambda part: {own.name: getattr(part, own.name) for own in fields(part)}))
