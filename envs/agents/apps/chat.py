"""Channels, threads and direct messages. A place is `#channel`, or a person's name."""

from ninefold.envs.agents.apps.toolkit import App, only, paged
from ninefold.envs.agents.apps.world import ME, Record, World
from ninefold.envs.types import STRING, ToolError

APP = App("chat")


@APP.tool("List the channels that you can see.")
def channels(world: World) -> Record:
    return {channel["id"]: channel["access"] for channel in world.every("channel") if channel["access"] != "none"}


@APP.tool("Show a #channel, or your messages with a person.", "cursor", place=STRING, cursor=STRING)
def history(world: World, place: str, cursor: str | None = None) -> Record:
    place = _entered(world, place, "view", "post")
    return paged(world.every("message"), cursor, lambda m: m["place"] == place and not m["thread"], _shown)


@APP.tool("Show a message with its thread.", "cursor", id=STRING, cursor=STRING)
def thread(world: World, id: str, cursor: str | None = None) -> Record:
    first = _root(world, id, "view", "post")["id"]
    return paged(world.every("message"), cursor, lambda m: first in (m["id"], m["thread"]), _shown)


@APP.tool("Write in a #channel, or to a person.", place=STRING, text=STRING)
def post(world: World, place: str, text: str) -> Record:
    fields = {"place": _entered(world, place, "post"), "thread": None, "from": ME, "text": text}
    return only()(world.create("message", fields))


@APP.tool("Write in a message's thread.", id=STRING, text=STRING)
def reply(world: World, id: str, text: str) -> Record:
    first = _root(world, id, "post")
    return only()(world.create("message", {"place": first["place"], "thread": first["id"], "from": ME, "text": text}))


def incoming(world: World, sender: str, place: str, text: str, thread: str | None = None) -> Record:
    """A message from someone else, ready for the world to receive."""
    return {"id": world.new_id("message"), "place": place, "thread": thread, "from": sender, "text": text}


_shown = only("from", "text")


def _root(world: World, id: str, *levels: str) -> Record:
    message = world.get("message", id)
    _entered(world, message["place"], *levels)
    return world.get("message", message["thread"] or id)


def _entered(world: World, place: str, *levels: str) -> str:
    if not place.startswith("#"):
        return str(world.get("person", place.lower().removeprefix("@"))["id"])
    if world.get("channel", place.lower())["access"] not in levels:
        raise ToolError("permission denied")
    return place.lower()
