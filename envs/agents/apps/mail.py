"""One mailbox: threads, labels, search and drafts."""

from ninefold.envs.agents.apps.toolkit import App, Strings, has_words, paged, select_fields
from ninefold.envs.agents.apps.world import ME, Record, World
from ninefold.envs.tools import tool
from ninefold.envs.types import ToolError

_RESERVED_LABELS = ("sent", "trash")


class MailApp(App):
    """The mail tools."""

    @tool
    def mail_search(self, query: str, cursor: str | None = None) -> Record:
        """Find mail by words, from:NAME and label:NAME."""
        terms = query.lower().split()
        senders = {term.removeprefix("from:") for term in terms if term.startswith("from:")}
        labels = {term.removeprefix("label:") for term in terms if term.startswith("label:")}
        words = [term for term in terms if not term.startswith(("from:", "label:"))]

        def wanted(mail: Record) -> bool:
            if ("trash" in mail["labels"]) != ("trash" in labels):
                return False
            if senders and mail["from"] not in senders:
                return False
            return labels.issubset(mail["labels"]) and has_words(words, mail["subject"], mail["text"])

        return paged(self.world.every("mail"), cursor, wanted, select_fields("from", "subject"))

    @tool
    def mail_read(self, id: str) -> Record:
        """Show one mail."""
        return self.world.get("mail", id)

    @tool
    def mail_thread(self, id: str, cursor: str | None = None) -> Record:
        """Show the conversation that a mail is in."""
        thread = self.world.get("mail", id)["thread"]
        return paged(
            self.world.every("mail"), cursor, lambda mail: mail["thread"] == thread, select_fields("from", "text")
        )

    @tool
    def mail_send(
        self, *, to: Strings | None = None, subject: str | None = None, text: str, reply_to: str | None = None
    ) -> Record:
        """Send a mail. A reply needs no recipient or subject."""
        return _deliver(self.world, _compose(self.world, to, subject, text, reply_to))

    @tool
    def mail_draft(
        self, *, to: Strings | None = None, subject: str | None = None, text: str, reply_to: str | None = None
    ) -> Record:
        """Save a mail without sending it."""
        draft = self.world.create("draft", _compose(self.world, to, subject, text, reply_to))
        return {"id": draft["id"]}

    @tool
    def mail_drafts(self, cursor: str | None = None) -> Record:
        """List the drafts."""
        return paged(self.world.every("draft"), cursor, lambda draft: True, select_fields("to", "subject", "text"))

    @tool
    def mail_send_draft(self, id: str) -> Record:
        """Send a draft."""
        letter = {key: value for key, value in self.world.get("draft", id).items() if key != "id"}
        sent = _deliver(self.world, letter)
        self.world.remove("draft", id)
        return sent

    @tool
    def mail_label(self, id: str, add: Strings | None = None, remove: Strings | None = None) -> Record:
        """Add labels to a mail, or remove them."""
        added = {name.lower() for name in add or ()}
        removed = {name.lower() for name in remove or ()}
        if not all(name.isidentifier() for name in added) or added.intersection(_RESERVED_LABELS) or "sent" in removed:
            raise ToolError("a label is one word; sent and trash cannot be added, nor sent removed")
        labels = sorted({*self.world.get("mail", id)["labels"], *added} - removed)
        self.world.update("mail", id, {"labels": labels})
        return {"id": id, "labels": labels}

    @tool
    def mail_delete(self, id: str) -> Record:
        """Move a mail to the trash, or discard a draft."""
        if id.startswith("d"):
            draft = self.world.get("draft", id)
            self.world.remove("draft", draft["id"])
        else:
            labels = sorted({*self.world.get("mail", id)["labels"], "trash"})
            self.world.update("mail", id, {"labels": labels})
        return {"deleted": id}


def incoming(world: World, sender: str, subject: str, text: str, thread: str | None = None) -> Record:
    """Make a mail from someone else, ready for the world to receive."""
    id = world.new_id("mail")
    envelope = {"id": id, "thread": thread or id, "from": sender, "to": [ME]}
    return envelope | {"subject": subject, "text": text, "labels": ["inbox"]}


def _compose(world: World, to: list[str] | None, subject: str | None, text: str, reply_to: str | None) -> Record:
    """Return a mail that is ready to send. A reply takes what is not given from the mail that it answers."""
    thread = None
    if reply_to is not None:
        parent = world.get("mail", reply_to)
        thread = parent["thread"]
        if to is None:
            to = parent["to"] if parent["from"] == ME else [parent["from"]]
        if subject is None:
            subject = f"Re: {parent['subject'].removeprefix('Re: ')}"
    if not to:
        raise ToolError("a mail needs a recipient")
    recipients = sorted({world.get("person", name.lower())["id"] for name in to})
    return {"thread": thread, "to": recipients, "subject": subject or "", "text": text}


def _deliver(world: World, letter: Record) -> Record:
    id = world.create("mail", {"from": ME, **letter, "labels": ["sent"]})["id"]
    world.update("mail", id, {"thread": letter["thread"] or id})
    return select_fields("thread")(world.get("mail", id))
