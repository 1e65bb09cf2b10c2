"""Channels, threads and direct messages. A place is `#channel`, or a person's name."""

from ninefold.envs.agents.apps.toolkit import App, paged, select_fields
from ninefold.envs.agents.apps.world import ME, Record, World
from ninefold.envs.tools import tool
from ninefold.envs.types import ToolError


class ChatApp(App):
    """The chat tools."""

    @tool
    def chat_channels(self) -> Record:
        """List the channels that you can see."""
        channels = self.world.every("channel")
        return {channel["id"]: channel["access"] for channel in channels if channel["access"] != "none"}

    @tool
    def chat_history(self, place: str, cursor: str | None = None) -> Record:
        """Show a #channel, or your messages with a person."""
        place = _permitted_place(self.world, place, "view", "post")

        def wanted(message: Record) -> bool:
            return message["place"] == place and not message["thread"]

        return paged(self.world.every("message"), cursor, wanted, select_fields("from", "text"))

    @tool
    def chat_thread(self, id: str, cursor: str | None = None) -> Record:
        """Show a message with its thread."""
        root = _thread_root(self.world, id, "view", "post")

        def wanted(message: Record) -> bool:
            return root["id"] in (message["id"], message["thread"])

        return paged(self.world.every("message"), cursor, wanted, select_fields("from", "text"))

    @tool
    def chat_post(self, place: str, text: str) -> Record:
        """Write in a #channel, or to a person."""
        return _write(self.world, _permitted_place(self.world, place, "post"), None, text)

    @tool
    def chat_reply(self, id: str, text: str) -> Record:
        """Write in a message's thread."""
        root = _thread_root(self.world, id, "post")
        return _write(self.world, root["place"], root["id"], text)


def incoming(world: World, sender: str, place: str, text: str, thread: str | None = None) -> Record:
    """Make a message from someone else, ready for the world to receive."""
    return {"id": world.new_id("message"), "place": place, "thread": thread, "from": sender, "text": text}


def _write(world: World, place: str, thread: str | None, text: str) -> Record:
    message = world.create("message", {"place": place, "thread": thread, "from": ME, "text": text})
    return {"id": message["id"]}


def _thread_root(world: World, id: str, *access: str) -> Record:
    """Return the first message of a message's thread, if the agent has such access to its place."""
    message = world.get("message", id)
    _permitted_place(world, message["place"], *access)
    return world.get("message", message["thread"] or id)


def _permitted_place(world: World, place: str, *access: str) -> str:
    """Return a place's id. In a channel the agent needs one of these kinds of access."""
    if not place.startswith("#"):
        return str(world.get("person", place.lower().removeprefix("@"))["id"])
    if world.get("channel", place.lower())["access"] not in access:
        raise ToolError("permission denied")
    return place.lower()
