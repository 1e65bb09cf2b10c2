"""What the apps have in common: declaring tools in MCP's shape, paging and matching words."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ninefold.envs.agents.apps.world import Record
from ninefold.envs.types import STRING, ToolError

Handler = Callable[..., Any]
PAGE_SIZE = 10
STRINGS = {"type": "array", "items": STRING}


class App:
    def __init__(self, name: str) -> None:
        self._name = name
        self.declarations: list[dict[str, Any]] = []
        """As MCP's `tools/list` gives them."""
        self.handlers: dict[str, Handler] = {}

    def tool(
        self, description: str, optional: str = "", **parameters: Mapping[str, Any]
    ) -> Callable[[Handler], Handler]:
        """The function takes the world and then the arguments, and returns plain data."""

        def declare(function: Handler) -> Handler:
            name = f"{self._name}_{function.__name__}"
            required = [key for key in parameters if key not in optional.split()]
            schema = {"type": "object", "properties": parameters, "required": required}
            self.declarations.append({"name": name, "description": description, "inputSchema": schema})
            self.handlers[name] = function
            return function

        return declare


def paged(
    records: Iterable[Record], cursor: str | None, wanted: Callable[[Record], bool], shown: Callable[[Record], Record]
) -> Record:
    """A cursor is the last record seen, so changing records between pages neither skips nor repeats any."""
    rest = iter(records)
    if cursor is not None and not any(record["id"] == cursor for record in rest):
        raise ToolError("no such cursor")
    found = list(itertools.islice(filter(wanted, rest), PAGE_SIZE + 1))
    more = {"cursor": found[PAGE_SIZE - 1]["id"]} if len(found) > PAGE_SIZE else {}
    return {"items": list(map(shown, found[:PAGE_SIZE])), **more}


def only(*keys: str) -> Callable[[Record], Record]:
    return lambda record: {key: record[key] for key in ("id", *keys)}


def has_words(words: Iterable[str], *texts: str) -> bool:
    """`words` are in lower case."""
    return all(map(" ".join(texts).lower().__contains__, words))
