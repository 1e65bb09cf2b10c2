"""One mailbox: threads, labels, search and drafts."""

from ninefold.envs.agents.apps.toolkit import STRINGS, App, has_words, only, paged
from ninefold.envs.agents.apps.world import ME, Record, World
from ninefold.envs.types import STRING, ToolError

APP = App("mail")
_RESERVED = ("sent", "trash")
_LETTER: Record = {"to": STRINGS, "subject": STRING, "text": STRING, "reply_to": STRING}


@APP.tool("Find mail by words, from:NAME and label:NAME.", "cursor", query=STRING, cursor=STRING)
def search(world: World, query: str, cursor: str | None = None) -> Record:
    terms = query.lower().split()
    senders, labels = ({t.removeprefix(key) for t in terms if t.startswith(key)} for key in ("from:", "label:"))
    words = [term for term in terms if not term.startswith(("from:", "label:"))]

    def wanted(mail: Record) -> bool:
        if ("trash" in mail["labels"]) != ("trash" in labels) or (senders and mail["from"] not in senders):
            return False
        return labels.issubset(mail["labels"]) and has_words(words, mail["subject"], mail["text"])

    return paged(world.every("mail"), cursor, wanted, only("from", "subject"))


@APP.tool("Show one mail.", id=STRING)
def read(world: World, id: str) -> Record:
    return world.get("mail", id)


@APP.tool("Show the conversation that a mail is in.", "cursor", id=STRING, cursor=STRING)
def thread(world: World, id: str, cursor: str | None = None) -> Record:
    first = world.get("mail", id)["thread"]
    return paged(world.every("mail"), cursor, lambda mail: mail["thread"] == first, only("from", "text"))


@APP.tool("Send a mail. A reply needs no recipient or subject.", "to subject reply_to", **_LETTER)
def send(world: World, **letter: object) -> Record:
    return _deliver(world, _addressed(world, letter))


@APP.tool("Save a mail without sending it.", "to subject reply_to", **_LETTER)
def draft(world: World, **letter: object) -> Record:
    return only()(world.create("draft", _addressed(world, letter)))


@APP.tool("List the drafts.", "cursor", cursor=STRING)
def drafts(world: World, cursor: str | None = None) -> Record:
    return paged(world.every("draft"), cursor, bool, only("to", "subject", "text"))


@APP.tool("Send a draft.", id=STRING)
def send_draft(world: World, id: str) -> Record:
    sent = _deliver(world, {key: value for key, value in world.get("draft", id).items() if key != "id"})
    world.remove("draft", id)
    return sent


@APP.tool("Add labels to a mail, or remove them.", "add remove", id=STRING, add=STRINGS, remove=STRINGS)
def label(world: World, id: str, add: list[str] | None = None, remove: list[str] | None = None) -> Record:
    added, removed = ({name.lower() for name in names or ()} for names in (add, remove))
    if not all(name.isidentifier() for name in added) or added.intersection(_RESERVED) or "sent" in removed:
        raise ToolError("a label is one word; sent and trash cannot be added, nor sent removed")
    world.update("mail", id, {"labels": sorted({*world.get("mail", id)["labels"], *added} - removed)})
    return only("labels")(world.get("mail", id))


@APP.tool("Move a mail to the trash, or discard a draft.", id=STRING)
def delete(world: World, id: str) -> Record:
    if id.startswith("d"):
        world.remove("draft", world.get("draft", id)["id"])
    else:
        world.update("mail", id, {"labels": sorted({*world.get("mail", id)["labels"], "trash"})})
    return {"deleted": id}


def incoming(world: World, sender: str, subject: str, text: str, thread: str | None = None) -> Record:
    """A mail from someone else, ready for the world to receive."""
    id = world.new_id("mail")
    envelope = {"id": id, "thread": thread or id, "from": sender, "to": [ME]}
    return envelope | {"subject": subject, "text": text, "labels": ["inbox"]}


def _addressed(world: World, letter: Record) -> Record:
    defaults: Record = {"thread": None, "to": [], "subject": ""}
    if "reply_to" in letter:
        parent = world.get("mail", letter["reply_to"])
        to = parent["to"] if parent["from"] == ME else [parent["from"]]
        defaults = {"thread": parent["thread"], "to": to, "subject": f"Re: {parent['subject'].removeprefix('Re: ')}"}
    whole = defaults | {key: value for key, value in letter.items() if key != "reply_to"}
    if not whole["to"]:
        raise ToolError("a mail needs a recipient")
    return whole | {"to": sorted({world.get("person", name.lower())["id"] for name in whole["to"]})}


def _deliver(world: World, letter: Record) -> Record:
    id = world.create("mail", {"from": ME, **letter, "labels": ["sent"]})["id"]
    world.update("mail", id, {"thread": letter["thread"] or id})
    return only("thread")(world.get("mail", id))
