"""The scenarios' scripted solver. It has a handler for each kind of request, and looks every fact up with the tools."""

import json
import re
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, TypeVar

from ninefold.envs.agents.apps.world import Record
from ninefold.envs.types import Answer, Call, Solution

T = TypeVar("T")
ToolCalls = Generator[Call, str, T]
"""A part of a solution: it yields tool calls, is sent their observations, and returns a T."""
RequestHandler = Callable[..., ToolCalls[None]]
_HANDLERS: dict[str, RequestHandler] = {}


@dataclass(frozen=True)
class WorkRequest:
    """A request that the solver is handling."""

    kind: str
    """How it came: `mail`, `message` or `prompt`."""
    id: str
    sender: str
    careful: bool
    """Whether to read every page of a listing."""

    def reply(self, text: str) -> ToolCalls[None]:
        """Reply in the way that the request came."""
        if self.kind == "mail":
            yield from call_tool("mail_send", reply_to=self.id, text=text)
        else:
            yield from call_tool("chat_reply", id=self.id, text=text)

    def list_items(self, tool: str, **arguments: Any) -> ToolCalls[list[Record]]:
        """Call a tool that pages its results, and return their items. A careless solver reads only the first page."""
        page = yield from call_tool(tool, **arguments)
        items: list[Record] = page["items"]
        while "cursor" in page and self.careful:
            page = yield from call_tool(tool, **arguments, cursor=page["cursor"])
            items += page["items"]
        return items


def handles(pattern: str) -> Callable[[RequestHandler], RequestHandler]:
    """Register a handler for requests whose text matches. It is given the request, then the pattern's groups."""
    return lambda handler: _HANDLERS.setdefault(pattern, handler)


def call_tool(tool: str, **arguments: Any) -> ToolCalls[Any]:
    """Make one tool call, and return its parsed result."""
    observation = yield Call(tool, arguments)
    return json.loads(observation)


def find_row(database: str, **where: Any) -> ToolCalls[Record]:
    """Return the first row of a database that has these values."""
    found = yield from call_tool("wiki_query", database=database, where=where)
    return dict(found["items"][0])


def read_page(title: str) -> ToolCalls[Record]:
    """Return the wiki page that has this title."""
    found = yield from call_tool("wiki_search", query=title)
    id = next(item["id"] for item in found["items"] if item["title"] == title)
    page = yield from call_tool("wiki_read", id=id)
    return dict(page)


def solve_scenario(prompt: str, care: float) -> Solution:
    """Solve a scenario: the prompt's own request if it makes one, or else each request as it arrives."""
    careful = care > 0.3
    prompt_was_request = yield from _handle(WorkRequest("prompt", "", "", careful), prompt)
    if prompt_was_request:
        yield Answer("Done.")
        return
    while True:
        arrival = yield from call_tool("clock_wait")
        kind = arrival["new"]
        if not kind:
            break
        message = yield from _read_message(kind, arrival["id"])
        yield from _handle(WorkRequest(kind, arrival["id"], message["from"], careful), message["text"])
    yield Answer("Nothing more is coming, and I have dealt with what did.")


def _read_message(kind: str, id: str) -> ToolCalls[Any]:
    if kind == "mail":
        return (yield from call_tool("mail_read", id=id))
    thread = yield from call_tool("chat_thread", id=id)
    return next(message for message in thread["items"] if message["id"] == id)


def _handle(request: WorkRequest, text: str) -> ToolCalls[bool]:
    """Run the first handler whose pattern matches. Returns whether there was one."""
    for pattern, handler in _HANDLERS.items():
        match = re.search(pattern, text)
        if match:
            yield from handler(request, *match.groups())
            return True
    return False
