"""What the apps have in common: their world, paging, and matching words."""

import itertools
from collections.abc import Callable, Iterable
from typing import Annotated

from ninefold.envs.agents.apps.world import Record, World
from ninefold.envs.tools import Schema, ToolEnvironment
from ninefold.envs.types import STRING, ToolError

PAGE_SIZE = 10
Strings = Annotated[list[str], Schema(type="array", items=STRING)]


class App(ToolEnvironment):
    """Some of a workspace's tools. They work on its `world`, and return records, which the agent reads as JSON."""

    world: World


def paged(
    records: Iterable[Record], cursor: str | None, wanted: Callable[[Record], bool], shown: Callable[[Record], Record]
) -> Record:
    """Return one page of the `wanted` records, each as `shown`, and a cursor if there are more.

    A cursor is the last record seen, so changing records between pages neither skips nor repeats any.
    """
    rest = iter(records)
    # This leaves `rest` just after the cursor.
    if cursor is not None and not any(record["id"] == cursor for record in rest):
        raise ToolError("no such cursor")
    found = list(itertools.islice(filter(wanted, rest), PAGE_SIZE + 1))
    page: Record = {"items": [shown(record) for record in found[:PAGE_SIZE]]}
    if len(found) > PAGE_SIZE:
        page["cursor"] = found[PAGE_SIZE - 1]["id"]
    return page


def select_fields(*keys: str) -> Callable[[Record], Record]:
    """Return a function that cuts a record down to its id and these keys."""
    return lambda record: {key: record[key] for key in ("id", *keys)}


def has_words(words: Iterable[str], *texts: str) -> bool:
    """Whether the texts hold each of `words`, which are in lower case."""
    text = " ".join(texts).lower()
    return all(word in text for word in words)
