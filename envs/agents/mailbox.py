"""An offline mailbox and chat."""

import json

from ninefold.envs.types import STRING, Call, Environment, Snapshot, Tool, ToolError

TOOLS = (
    Tool("inbox", "List the mail from one person.", {"sender": STRING}),
    Tool("history", "Show what one person wrote to you in chat.", {"peer": STRING}),
    Tool("status", "Say whether someone is in, or who covers for them.", {"person": STRING}),
    Tool("send", "Send a mail.", {"to": STRING, "text": STRING}),
    Tool("post", "Write to someone in chat.", {"to": STRING, "text": STRING}),
    Tool("archive", "Take a mail out of the inbox.", {"id": {"type": "integer"}}),
)


class MailboxEnv(Environment):
    """State: `people` (name to cover, or None), `mail`, `chat`, and what the agent did: `sent` and `archived`."""

    tools = TOOLS

    def __init__(self, world: Snapshot) -> None:
        self.restore({**world, "sent": [], "archived": []})

    def call(self, call: Call) -> str:
        return str(getattr(self, f"_{call.name}")(**call.arguments))

    def submit(self, reply: str) -> None:
        pass

    def snapshot(self) -> Snapshot:
        return dict(json.loads(json.dumps(self._state)))

    def restore(self, snapshot: Snapshot) -> None:
        self._state = json.loads(json.dumps(snapshot))

    def close(self) -> None:
        pass

    def _inbox(self, sender: str) -> str:
        self._know(sender)
        lines = [
            f"#{mail['id']} {mail['text']}"
            for mail in self._state["mail"]
            if mail["from"] == sender and mail["id"] not in self._state["archived"]
        ]
        return "\n".join(lines) or "No mail."

    def _history(self, peer: str) -> str:
        self._know(peer)
        return "\n".join(line["text"] for line in self._state["chat"] if line["from"] == peer) or "No messages."

    def _status(self, person: str) -> str:
        self._know(person)
        cover = self._state["people"][person]
        return f"Away, covered by {cover}." if cover else "In the office."

    def _send(self, to: str, text: str) -> str:
        return self._deliver("mail", to, text)

    def _post(self, to: str, text: str) -> str:
        return self._deliver("chat", to, text)

    def _archive(self, id: int) -> str:
        if id in self._state["archived"] or all(mail["id"] != id for mail in self._state["mail"]):
            raise ToolError("no such mail in the inbox")
        self._state["archived"].append(id)
        return "Archived."

    def _deliver(self, via: str, to: str, text: str) -> str:
        self._know(to)
        self._state["sent"].append({"via": via, "to": to, "text": text})
        return "Delivered."

    def _know(self, person: str) -> None:
        if person not in self._state["people"]:
            raise ToolError("no such person")
