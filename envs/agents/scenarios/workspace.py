"""The environment: the four apps, and a clock that delivers events."""

import json
from collections.abc import Sequence

from ninefold.envs.agents.apps import chat, mail
from ninefold.envs.agents.apps.chat import ChatApp
from ninefold.envs.agents.apps.courses import CoursesApp
from ninefold.envs.agents.apps.mail import MailApp
from ninefold.envs.agents.apps.wiki import WikiApp
from ninefold.envs.agents.apps.world import DAY, Record, World, format_time
from ninefold.envs.agents.scenarios.checks import Event, is_done, messages_to
from ninefold.envs.tools import tool
from ninefold.envs.types import Call, Snapshot, ToolError

MAX_ARGUMENT_CHARACTERS = 4000
_REMINDER = "Nothing came of what I asked on day {day}, so I have had to see to it myself."


# The tools of the last base class are listed first.
class WorkspaceEnv(CoursesApp, ChatApp, WikiApp, MailApp):
    """The four apps and a clock. Time moves only when the agent waits, so a slow model is not a late one."""

    def __init__(self, world: Snapshot, events: Sequence[Event]) -> None:
        """An event with no `arrives` is set by the prompt."""
        self._events = events
        in_prompt = [number for number, event in enumerate(events) if not event["arrives"]]
        self.restore({"world": world, "next": len(in_prompt), "happened": in_prompt})

    def call(self, call: Call) -> str:
        if len(json.dumps(call.arguments, ensure_ascii=False)) > MAX_ARGUMENT_CHARACTERS:
            raise ToolError(f"a call's arguments hold at most {MAX_ARGUMENT_CHARACTERS} characters")
        return super().call(call)

    def snapshot(self) -> Snapshot:
        return {"world": self.world.snapshot(), "next": self._next, "happened": list(self._happened)}

    def restore(self, snapshot: Snapshot) -> None:
        self.world = World(snapshot["world"])
        self._next = snapshot["next"]
        self._happened = list(snapshot["happened"])

    @tool
    def clock_wait(self) -> Record:
        """Let time pass until something new arrives."""
        while self._next < len(self._events):
            number = self._next
            self._next += 1
            arrivals = self._arrivals(number)
            if arrivals:
                event = self._events[number]
                self.world.time = event["day"] * DAY + event["minute"]
                for kind, record in arrivals:
                    self.world.receive(kind, record)
                return {"time": format_time(self.world.time), "new": kind, "id": record["id"]}
        return {"time": format_time(self.world.time), "new": None}

    def _arrivals(self, number: int) -> list[tuple[str, Record]]:
        """Return the records that an event brings, each with its kind. The agent is told of the last.

        What follows an earlier event depends on how that one was dealt with.
        """
        event = self._events[number]
        world = self.world
        if event["after"] is not None:
            if event["after"] not in self._happened:
                return []
            cause = self._events[event["after"]]
            changes = world.changes().get(cause["day"], [])
            if not is_done(cause, changes, world):
                return [("mail", mail.incoming(world, cause["sender"], "No answer", _REMINDER.format(**cause)))]
            asked = messages_to(event["sender"], changes, world) if event["is_reply"] else []
            if asked and asked[-1].after:
                self._happened.append(number)
                return [_answer(world, event, asked[-1].kind, asked[-1].after)]
        self._happened.append(number)
        return list(event["arrives"])


def _answer(world: World, event: Event, kind: str, question: Record) -> tuple[str, Record]:
    """Return the answer to the agent's question, which comes back by the way that it was asked."""
    sender = event["sender"]
    _, scripted = event["arrives"][-1]
    if kind == "mail":
        subject = f"Re: {question['subject'].removeprefix('Re: ')}"
        return kind, mail.incoming(world, sender, subject, scripted["text"], question["thread"])
    return kind, chat.incoming(world, sender, question["place"], scripted["text"], question["thread"])
