"""Pass on where a meeting is. The mail may have been corrected in chat, and the recipient may be away."""

import random
import re
from dataclasses import dataclass, replace
from typing import Any

from ninefold.core.errors import InputError
from ninefold.core.settings import setting
from ninefold.envs.env import Env
from ninefold.envs.env_family import EnvFamily
from ninefold.envs.tools import tool
from ninefold.envs.types import Answer, Call, Solution, ToolError, Verdict

PEOPLE = tuple("ada ben cleo dev eli fay gus hana ivo jun kai lena milo nia omar pia".split())
TOPICS = tuple("audit design hiring launch payroll roadmap safety sales".split())
ROOMS = tuple("alder aspen birch cedar elm fir hazel larch maple oak olive pine rowan spruce willow yew".split())
_RULES = "A chat message from the sender overrides their mail. If the recipient is away, tell their cover instead."
_ARCHIVE_FROM_LEVEL = 3


@dataclass
class RelayConfig:
    """How the `relay` environment's tasks are generated."""

    corrected: float = setting(0.3, at_least=0, at_most=1)
    """The share of errands whose room was changed in chat after the mail was sent."""
    away: float = setting(0.15, at_least=0, at_most=1)
    """The share of errands whose recipient is away, so that their cover must be told."""
    via: str = setting("either", choices=("either", "mail", "chat"))
    """How the recipient is to be told: `mail`, `chat`, or `either` for one of them at random."""
    cue: bool = False
    """With `via=either`: whether an errand is by chat just when its room was changed. The cold start's tasks have no
    cue, so only RL can find it."""


class RelayEnv(Env):
    """Errands in a mailbox and a chat.

    Level 2 adds mail on other meetings, level 3 archiving, and each level after that one more errand. The state has
    `people` (each name's cover, or None), `mail`, `chat`, and what the agent did: `sent` and `archived`.
    """

    max_level = 7
    words = PEOPLE + TOPICS + ROOMS

    def __init__(self, config: RelayConfig) -> None:
        self._config = config

    def generate(self, rng: random.Random, level: int) -> dict[str, Any]:
        count = max(1, level - 2)
        people = rng.sample(PEOPLE, 3 * count)
        mail_ids = rng.sample(range(1, max(10, 4 * count)), 2 * count)
        world: dict[str, Any] = {"people": dict.fromkeys(PEOPLE), "mail": [], "chat": []}
        errands = [self._add_errand(world, rng, level, people[i::count], mail_ids[i::count]) for i in range(count)]
        world["mail"].sort(key=lambda mail: mail["id"])
        sentences = [
            f"Find which room {errand['from']} mailed you for the {errand['topic']} meeting "
            f"and tell {errand['for']} by {errand['via']}."
            for errand in errands
        ]
        if level >= _ARCHIVE_FROM_LEVEL:
            sentences.append("Archive each mail that you pass on.")
        prompt = " ".join([*sentences, _RULES])
        return {"task_key": prompt, "prompt": prompt, "world": world, "errands": errands}

    def start(self, task: dict[str, Any]) -> dict[str, Any]:
        return {**task["world"], "sent": [], "archived": []}

    @tool
    def inbox(self, state: dict[str, Any], sender: str) -> str:
        """List the mail from one person."""
        _check_person(state, sender)
        lines = [
            f"#{mail['id']} {mail['text']}"
            for mail in state["mail"]
            if mail["from"] == sender and mail["id"] not in state["archived"]
        ]
        return "\n".join(lines) or "No mail."

    @tool
    def history(self, state: dict[str, Any], peer: str) -> str:
        """Show what one person wrote to you in chat."""
        _check_person(state, peer)
        return "\n".join(line["text"] for line in state["chat"] if line["from"] == peer) or "No messages."

    @tool
    def status(self, state: dict[str, Any], person: str) -> str:
        """Say whether someone is in, or who covers for them."""
        _check_person(state, person)
        cover = state["people"][person]
        return f"Away, covered by {cover}." if cover else "In the office."

    @tool
    def send(self, state: dict[str, Any], to: str, text: str) -> str:
        """Send a mail."""
        return _deliver(state, "mail", to, text)

    @tool
    def post(self, state: dict[str, Any], to: str, text: str) -> str:
        """Write to someone in chat."""
        return _deliver(state, "chat", to, text)

    @tool
    def archive(self, state: dict[str, Any], id: int) -> str:
        """Take a mail out of the inbox."""
        if id in state["archived"] or all(mail["id"] != id for mail in state["mail"]):
            raise ToolError("no such mail in the inbox")
        state["archived"].append(id)
        return "Archived."

    def verify(self, task: dict[str, Any], state: dict[str, Any]) -> Verdict:
        errands = task["errands"]
        for errand in errands:
            if not any(_fulfils(message, errand) for message in state["sent"]):
                return Verdict(0.0, f"{errand['to']} was not told {errand['room']} by {errand['via']}")
        if len(state["sent"]) > len(errands):
            return Verdict(0.0, "collateral change: a message that nobody asked for")
        to_archive = {errand["id"] for errand in errands if errand["archive"]}
        archived = set(state["archived"])
        if archived - to_archive:
            return Verdict(0.0, "collateral change: other mail was archived")
        if to_archive - archived:
            return Verdict(0.0, "a mail was not archived")
        return Verdict(1.0, "every errand done")

    def solve(self, task: dict[str, Any], care: float) -> Solution:
        """Do each errand, knowing only what the prompt says and what the tools return."""
        for errand in task["errands"]:
            recipient = errand["for"]
            listing = yield Call("inbox", {"sender": errand["from"]})
            mail_id, room = re.findall(rf"#(\d+) The {errand['topic']} meeting is in (\w+)", listing)[0]
            if care > 0.68:
                chat = yield Call("history", {"peer": errand["from"]})
                moved = re.search(r"moved to (\w+)", chat)
                room = moved[1] if moved else room
            if care > 0.88:
                status = yield Call("status", {"person": recipient})
                covered = re.search(r"covered by (\w+)", status)
                recipient = covered[1] if covered else recipient
            yield Call("send" if errand["via"] == "mail" else "post", {"to": recipient, "text": room})
            if errand["archive"]:
                yield Call("archive", {"id": int(mail_id)})
        yield Answer("Done.")

    def _add_errand(
        self, world: dict[str, Any], rng: random.Random, level: int, people: list[str], mail_ids: list[int]
    ) -> dict[str, Any]:
        """Put one errand's mail and chat into `world`. Return what the prompt asks for, and what is right."""
        sender, recipient, cover = people
        topics = rng.sample(TOPICS, 2)
        rooms = rng.sample(ROOMS, 3)
        for index in range(min(level, 2)):
            text = f"The {topics[index]} meeting is in {rooms[index]}."
            world["mail"].append({"id": mail_ids[index], "from": sender, "text": text})
        corrected = rng.random() < self._config.corrected
        if corrected:
            world["chat"].append({"from": sender, "text": f"Sorry, {topics[0]} has moved to {rooms[2]}."})
        away = rng.random() < self._config.away
        if away:
            world["people"][recipient] = cover
        return {
            "from": sender,
            "for": recipient,
            "topic": topics[0],
            "via": self._channel(rng, corrected),
            "id": mail_ids[0],
            "archive": level >= _ARCHIVE_FROM_LEVEL,
            "to": cover if away else recipient,
            "room": rooms[2] if corrected else rooms[0],
        }

    def _channel(self, rng: random.Random, corrected: bool) -> str:
        if self._config.via != "either":
            return self._config.via
        if self._config.cue:
            return "chat" if corrected else "mail"
        return rng.choice(["mail", "chat"])


class Relay(EnvFamily):
    """The `relay` environment."""

    name = "relay"
    domain = "agents"
    stores_reply = False

    def __init__(self, config: RelayConfig) -> None:
        super().__init__(RelayEnv(config))
        self.config = config

    def for_demonstrations(self) -> "Relay":
        return Relay(replace(self.config, cue=False))

    def check_config(self) -> None:
        if self.config.cue and self.config.via != "either":
            raise InputError("relay.cue: is in the choice of mail or chat, so it needs relay.via=either")


def _check_person(state: dict[str, Any], person: str) -> None:
    if person not in state["people"]:
        raise ToolError("no such person")


def _deliver(state: dict[str, Any], via: str, to: str, text: str) -> str:
    _check_person(state, to)
    state["sent"].append({"via": via, "to": to, "text": text})
    return "Delivered."


def _fulfils(message: dict[str, str], errand: dict[str, Any]) -> bool:
    # Naming several rooms is a hedge, not an answer.
    rooms = set(re.findall(r"[a-z]+", message["text"].lower())) & set(ROOMS)
    return (message["via"], message["to"], rooms) == (errand["via"], errand["to"], {errand["room"]})
