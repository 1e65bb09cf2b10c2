"""Writing a scenario: its world as the work begins, and the events that follow."""

import itertools
import random
from collections.abc import Sequence
from typing import Any

from ninefold.envs.agents.apps import chat, mail
from ninefold.envs.agents.apps.world import DAY, Record, World
from ninefold.envs.agents.relay import PEOPLE, ROOMS, TOPICS
from ninefold.envs.agents.scenarios.checks import Event, Requirement, numbers_in

SURNAMES = tuple("abe bell cruz diaz fox gill hart ito kerr lund moss nash orr park roy shaw".split())
TRADES = tuple("works labs foods freight print metals glass paper media power".split())
_OPENS, _CLOSES = 9 * 60, 17 * 60


class Script:
    """Each story has people and firms of its own, so that stories cannot disturb one another."""

    def __init__(self, rng: random.Random, channel: str, days: int, batch: int) -> None:
        """`batch` is about how many items a bulk request covers."""
        self.rng, self.channel, self.days, self.world = rng, channel, days, World()
        self.world.time = DAY + _OPENS
        self._batch, self._events = batch, list[Event]()
        self._names = iter(_shuffled(rng, [f"{a}_{b}" for a, b in itertools.product(PEOPLE, SURNAMES)]))
        self._firms = iter(_shuffled(rng, [f"{a}_{b}" for a, b in itertools.product(ROOMS, TRADES)]))
        self._crowd: list[str] = []
        for name, access in ((channel, "post"), ("#news", "view"), ("#board", "none")):
            self.world.receive("channel", {"id": name, "access": access})
        self.page("Salaries", "For the board alone.", "none")
        for topic in rng.sample(TOPICS, 3):
            self.mail(self.crowd(3)[0], f"The {topic} meeting", f"We meet in the {rng.choice(ROOMS)} room.")

    def batch(self) -> int:
        return self.rng.randint(self._batch, self._batch + self._batch // 4 + 1)

    def person(self) -> str:
        return str(self.world.receive("person", {"id": next(self._names)})["id"])

    def crowd(self, count: int) -> list[str]:
        """People who ask for nothing, and so can be in many stories."""
        self._crowd += [self.person() for _ in range(count - len(self._crowd))]
        return self.rng.sample(self._crowd, count)

    def firm(self) -> str:
        return next(self._firms)

    def mail(self, sender: str, subject: str, text: str) -> str:
        return str(self.world.receive("mail", mail.incoming(self.world, sender, subject, text))["id"])

    def page(self, title: str, text: str, access: str = "view") -> str:
        return str(self.world.receive("page", {"title": title, "text": text, "access": access})["id"])

    def database(self, name: str, /, **columns: Any) -> None:
        self.world.receive("database", {"id": name, "columns": columns, "access": "edit"})

    def row(self, database: str, **values: Any) -> str:
        return str(self.world.receive("row", {"database": database, **values})["id"])

    def ask(
        self,
        sender: str,
        text: str,
        duties: Sequence[Requirement],
        after: Event | None = None,
        *,
        brings: Sequence[tuple[str, Record]] = (),
        is_reply: bool = False,
    ) -> Event:
        """A request by mail or chat, with any records that it `brings`. One that follows another comes days later."""
        rng, world = self.rng, self.world
        day = after["day"] + rng.randint(1, 2) if after else rng.randint(1, max(1, self.days - 1))
        if rng.random() < 0.5:
            request = "mail", mail.incoming(world, sender, rng.choice(["A request", "Can you help?"]), text)
        else:
            request = "message", chat.incoming(world, sender, rng.choice([sender, self.channel]), text)
        event = {"day": min(day, self.days), "minute": rng.randrange(_OPENS, _CLOSES), "sender": sender}
        event |= {
            "arrives": [list(each) for each in (*brings, request)],
            "duties": list(duties),
            "numbers": numbers_in(text),
        }
        event |= {"after": after, "is_reply": is_reply}
        # What would come after the last day never does.
        if not after or after["day"] < self.days:
            self._events.append(event)
        return event

    def order(self, text: str, duties: Sequence[Requirement]) -> str:
        """A request that the prompt itself makes."""
        self.ask(self.person(), text, duties).update(arrives=[], day=1, minute=0)
        return text

    def events(self) -> list[Event]:
        """In order of time, and pointing to one another by number."""
        ordered = sorted(self._events, key=lambda event: (event["day"], event["minute"]))
        numbers = {id(event): number for number, event in enumerate(ordered)}
        return [event | {"after": event["after"] and numbers[id(event["after"])]} for event in ordered]


def _shuffled(rng: random.Random, items: list[str]) -> list[str]:
    return rng.sample(items, len(items))
