"""The scripted solver. It knows how to answer each kind of request, and looks up everything else."""

import json
import re
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, TypeVar

from ninefold.envs.agents.apps.world import Record
from ninefold.envs.types import Answer, Call, Solution

T = TypeVar("T")
Steps = Generator[Call, str, T]
Routine = Callable[..., Steps[None]]
_ROUTINES: dict[str, Routine] = {}


@dataclass(frozen=True)
class WorkRequest:
    kind: str
    id: str
    sender: str
    careful: bool
    """Whether to read every page of a listing."""

    def reply(self, text: str) -> Steps[None]:
        if self.kind == "mail":
            yield from use("mail_send", reply_to=self.id, text=text)
        else:
            yield from use("chat_reply", id=self.id, text=text)

    def listing(self, tool: str, **arguments: Any) -> Steps[list[Record]]:
        page = yield from use(tool, **arguments)
        items: list[Record] = page["items"]
        while "cursor" in page and self.careful:
            page = yield from use(tool, **arguments, cursor=page["cursor"])
            items += page["items"]
        return items


def answers(pattern: str) -> Callable[[Routine], Routine]:
    """Marks the routine for requests that match. It is given the request, then the pattern's groups."""
    return lambda routine: _ROUTINES.setdefault(pattern, routine)


def use(tool: str, **arguments: Any) -> Steps[Any]:
    return json.loads((yield Call(tool, arguments)))


def row(database: str, **where: Any) -> Steps[Record]:
    found = yield from use("wiki_query", database=database, where=where)
    return dict(found["items"][0])


def page(title: str) -> Steps[Record]:
    found = yield from use("wiki_search", query=title)
    return dict((yield from use("wiki_read", id=next(p["id"] for p in found["items"] if p["title"] == title))))


def work(prompt: str, care: float) -> Solution:
    careful = care > 0.3
    if (yield from _deal_with(WorkRequest("prompt", "", "", careful), prompt)):
        yield Answer("Done.")
        return
    while (news := (yield from use("clock_wait")))["new"]:
        if news["new"] == "mail":
            letter = yield from use("mail_read", id=news["id"])
        else:
            letter = next(m for m in (yield from use("chat_thread", id=news["id"]))["items"] if m["id"] == news["id"])
        yield from _deal_with(WorkRequest(news["new"], news["id"], letter["from"], careful), letter["text"])
    yield Answer("Nothing more is coming, and I have dealt with what did.")


def _deal_with(request: WorkRequest, text: str) -> Steps[bool]:
    for pattern, routine in _ROUTINES.items():
        if match := re.search(pattern, text):
            yield from routine(request, *match.groups())
            return True
    return False
