"""The environment: the four apps, and a clock that delivers events."""

import json
from collections.abc import Sequence

from ninefold.envs.agents.apps import chat, courses, mail, wiki
from ninefold.envs.agents.apps.world import DAY, Record, World, clock
from ninefold.envs.agents.scenarios.checks import Event, is_done, messages_to
from ninefold.envs.types import Call, Environment, Snapshot, Tool, ToolError

MAX_ARGUMENT_CHARACTERS = 4000
_APPS = (mail.APP, wiki.APP, chat.APP, courses.APP)
_HANDLERS = {name: handler for app in _APPS for name, handler in app.handlers.items()}
WAIT = Tool("clock_wait", "Let time pass until something new arrives.")
TOOLS = (*(Tool.from_mcp(declared) for app in _APPS for declared in app.declarations), WAIT)
_REMINDER = "Nothing came of what I asked on day {day}, so I have had to see to it myself."


class WorkspaceEnv(Environment):
    """Time moves only when the agent waits, so a slow model is not a late one."""

    tools = TOOLS

    def __init__(self, world: Snapshot, events: Sequence[Event]) -> None:
        """An event with no `arrives` is set by the prompt."""
        self._events = events
        given = [number for number, event in enumerate(events) if not event["arrives"]]
        self.restore({"world": world, "next": len(given), "happened": given})

    def call(self, call: Call) -> str:
        if len(json.dumps(call.arguments, ensure_ascii=False)) > MAX_ARGUMENT_CHARACTERS:
            raise ToolError(f"a call's arguments hold at most {MAX_ARGUMENT_CHARACTERS} characters")
        result = self._wait() if call.name == WAIT.name else _HANDLERS[call.name](self.world, **call.arguments)
        return json.dumps(result, ensure_ascii=False)

    def submit(self, reply: str) -> None:
        pass

    def snapshot(self) -> Snapshot:
        return {"world": self.world.snapshot(), "next": self._next, "happened": list(self._happened)}

    def restore(self, snapshot: Snapshot) -> None:
        self.world, self._next, self._happened = World(snapshot["world"]), snapshot["next"], list(snapshot["happened"])

    def close(self) -> None:
        pass

    def _wait(self) -> Record:
        while self._next < len(self._events):
            number, self._next = self._next, self._next + 1
            if arrivals := self._arrivals(number):
                self.world.time = self._events[number]["day"] * DAY + self._events[number]["minute"]
                for kind, record in arrivals:
                    self.world.receive(kind, record)
                return {"time": clock(self.world.time), "new": kind, "id": record["id"]}
        return {"time": clock(self.world.time), "new": None}

    def _arrivals(self, number: int) -> list[tuple[str, Record]]:
        """The last is the one that the agent is told of. What follows an event depends on how it was dealt with."""
        event, world = self._events[number], self.world
        if event["after"] is not None:
            if event["after"] not in self._happened:
                return []
            cause = self._events[event["after"]]
            changes = world.changes().get(cause["day"], [])
            if not is_done(cause, changes, world):
                return [("mail", mail.incoming(world, cause["sender"], "No answer", _REMINDER.format(**cause)))]
            asked = messages_to(event["sender"], changes, world) if event["is_reply"] else []
            if asked and (question := asked[-1].after):
                self._happened.append(number)
                return [_answer(world, event, asked[-1].kind, question)]
        self._happened.append(number)
        return list(event["arrives"])


def _answer(world: World, event: Event, kind: str, question: Record) -> tuple[str, Record]:
    """It comes back by the way that the agent asked."""
    sender, text = event["sender"], event["arrives"][-1][1]["text"]
    if kind == "mail":
        subject = f"Re: {question['subject'].removeprefix('Re: ')}"
        return kind, mail.incoming(world, sender, subject, text, question["thread"])
    return kind, chat.incoming(world, sender, question["place"], text, question["thread"])
