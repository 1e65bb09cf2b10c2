"""Pass on where a meeting is. The mail may have been corrected in chat, and the recipient may be away."""

import random
import re
from dataclasses import dataclass
from typing import Any

from ninefold.core.settings import setting
from ninefold.envs.agents.mailbox import MailboxEnv
from ninefold.envs.types import Answer, Call, Snapshot, Solution, Task, TaskFamily, Verdict

PEOPLE = tuple("ada ben cleo dev eli fay gus hana ivo jun kai lena milo nia omar pia".split())
TOPICS = tuple("audit design hiring launch payroll roadmap safety sales".split())
ROOMS = tuple("alder aspen birch cedar elm fir hazel larch maple oak olive pine rowan spruce willow yew".split())
_RULES = "A chat message from the sender overrides their mail. If the recipient is away, tell their cover instead."
_ARCHIVE_FROM_LEVEL = 3


@dataclass
class RelayConfig:
    corrected: float = setting(0.3, least=0, most=1)
    """The share of errands whose room has changed since the mail."""
    away: float = setting(0.15, least=0, most=1)
    via: str = setting("either", among=("either", "mail", "chat"))
    """How the recipient is to be told."""


class Relay(TaskFamily):
    """Level 2 adds mail on other meetings, level 3 archiving, and each level after that one more errand."""

    name, domain, slow = "relay", "agents", False
    max_level = 7
    words = PEOPLE + TOPICS + ROOMS

    def __init__(self, config: RelayConfig) -> None:
        self.config = config

    def generate(self, rng: random.Random, level: int) -> Task:
        count = max(1, level - 2)
        cast, ids = rng.sample(PEOPLE, 3 * count), rng.sample(range(1, max(10, 4 * count)), 2 * count)
        world: Snapshot = {"people": dict.fromkeys(PEOPLE), "mail": [], "chat": []}
        errands = [_add_errand(self.config, world, rng, level, cast[i::count], ids[i::count]) for i in range(count)]
        world["mail"].sort(key=lambda mail: mail["id"])
        asks = [
            f"Find which room {errand['from']} mailed you for the {errand['topic']} meeting "
            f"and tell {errand['for']} by {errand['via']}."
            for errand in errands
        ]
        tidy = ["Archive each mail that you pass on."] if level >= _ARCHIVE_FROM_LEVEL else []
        prompt = " ".join([*asks, *tidy, _RULES])
        return Task(self.name, prompt, prompt, {"world": world, "errands": errands}, level)

    def open(self, task: Task) -> MailboxEnv:
        return MailboxEnv(task.data["world"])

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        errands, sent = task.data["errands"], snapshot["sent"]
        for errand in errands:
            if not any(_fulfils(message, errand) for message in sent):
                return Verdict(0.0, f"{errand['to']} was not told {errand['room']} by {errand['via']}")
        if len(sent) > len(errands):
            return Verdict(0.0, "collateral change: a message that nobody asked for")
        wanted, archived = {errand["id"] for errand in errands if errand["archive"]}, set(snapshot["archived"])
        if archived - wanted:
            return Verdict(0.0, "collateral change: other mail was archived")
        if wanted - archived:
            return Verdict(0.0, "a mail was not archived")
        return Verdict(1.0, "every errand done")

    def solve(self, task: Task, care: float) -> Solution:
        """Knows only what the prompt says and what it looks up."""
        for errand in task.data["errands"]:
            to = errand["for"]
            listing = yield Call("inbox", {"sender": errand["from"]})
            number, room = re.findall(rf"#(\d+) The {errand['topic']} meeting is in (\w+)", listing)[0]
            if care > 0.68:
                chat = yield Call("history", {"peer": errand["from"]})
                room = next(iter(re.findall(r"moved to (\w+)", chat)), room)
            if care > 0.88:
                status = yield Call("status", {"person": to})
                to = next(iter(re.findall(r"covered by (\w+)", status)), to)
            yield Call("send" if errand["via"] == "mail" else "post", {"to": to, "text": room})
            if errand["archive"]:
                yield Call("archive", {"id": int(number)})
        yield Answer("Done.")


def _add_errand(
    config: RelayConfig, world: Snapshot, rng: random.Random, level: int, cast: list[str], ids: list[int]
) -> dict[str, Any]:
    sender, recipient, cover = cast
    topics, rooms = rng.sample(TOPICS, 2), rng.sample(ROOMS, 3)
    for index in range(min(level, 2)):
        text = f"The {topics[index]} meeting is in {rooms[index]}."
        world["mail"].append({"id": ids[index], "from": sender, "text": text})
    corrected, away = rng.random() < config.corrected, rng.random() < config.away
    if corrected:
        world["chat"].append({"from": sender, "text": f"Sorry, {topics[0]} has moved to {rooms[2]}."})
    if away:
        world["people"][recipient] = cover
    return {
        "from": sender,
        "for": recipient,
        "topic": topics[0],
        "via": rng.choice(["mail", "chat"]) if config.via == "either" else config.via,
        "id": ids[0],
        "archive": level >= _ARCHIVE_FROM_LEVEL,
        "to": cover if away else recipient,
        "room": rooms[2] if corrected else rooms[0],
    }


def _fulfils(message: dict[str, str], errand: dict[str, Any]) -> bool:
    # Naming several rooms is a hedge, not an answer.
    named = set(re.findall(r"[a-z]+", message["text"].lower())) & set(ROOMS)
    return (message["via"], message["to"], named) == (errand["via"], errand["to"], {errand["room"]})
