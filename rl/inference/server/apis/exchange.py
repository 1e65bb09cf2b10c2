"""What each API implements: one request, and its reply as a whole or as server-sent events."""

import abc
import json
import secrets
from collections.abc import Iterator
from typing import Any, Literal

from ninefold.envs.types import Call
from ninefold.rl.inference.server.types import Reply, RequestError, ServerRequest

Json = dict[str, Any]
Channel = Literal["thinking", "text"]


class Exchange(abc.ABC):
    """One request and its reply, in an API's own form.

    A streamed reply is a series of blocks: the thinking, the text, and then each call.
    """

    request: ServerRequest

    def __init__(self, body: Json, model_name: str) -> None:
        """Raises RequestError for a body that cannot be answered."""
        self.model_name = model_name
        self.request = self._read(body)
        self._started = False
        self._sent: dict[Channel, str] = {}
        self._open: Channel | None = None
        self._open_from = 0
        """Where in its channel the open block began."""

    def events(self, reply: Reply) -> Iterator[str]:
        """Yield the events that bring the client from the last reply to this one."""
        if not self._started:
            self._started = True
            yield from self._start(reply)
        message = reply.message
        # Thinking that comes after some text waits for the end, so that the text stays one block.
        if "text" not in self._sent:
            yield from self._grow("thinking", message.thinking)
        yield from self._grow("text", message.text or None)
        if reply.finish:
            yield from self._grow("thinking", message.thinking)
            yield from self._close()
            for index, call in enumerate(message.calls):
                yield from self._call(index, call)
            yield from self._end(reply)

    def _grow(self, channel: Channel, whole: str | None) -> Iterator[str]:
        sent = self._sent.get(channel, "")
        if whole is None or (channel in self._sent and len(whole) <= len(sent)):
            return
        if self._open != channel:
            yield from self._close()
            self._open = channel
            self._open_from = len(sent)
            yield from self._open_block(channel)
        self._sent[channel] = whole
        yield from self._delta(channel, whole[len(sent) :])

    def _close(self) -> Iterator[str]:
        if self._open:
            yield from self._close_block(self._open, self._sent[self._open][self._open_from :])
        self._open = None

    @abc.abstractmethod
    def whole(self, reply: Reply) -> Json:
        """Return the body of a reply that is not streamed."""

    @abc.abstractmethod
    def error_events(self, error: RequestError) -> Iterator[str]:
        """Yield the events that end a stream which has failed."""

    @abc.abstractmethod
    def _read(self, body: Json) -> ServerRequest: ...

    @abc.abstractmethod
    def _start(self, reply: Reply) -> Iterator[str]: ...

    def _open_block(self, channel: Channel) -> Iterator[str]:
        yield from ()

    @abc.abstractmethod
    def _delta(self, channel: Channel, text: str) -> Iterator[str]: ...

    def _close_block(self, channel: Channel, text: str) -> Iterator[str]:
        yield from ()

    @abc.abstractmethod
    def _call(self, index: int, call: Call) -> Iterator[str]: ...

    @abc.abstractmethod
    def _end(self, reply: Reply) -> Iterator[str]: ...


def event(data: Json) -> str:
    """Write a server-sent event, named by its `type` if it has one."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    # Only ASCII, since some clients also split lines at U+2028 and U+0085.
    return f"{name}data: {json.dumps(data)}\n\n"


def new_id(prefix: str) -> str:
    """Return a random id."""
    return prefix + secrets.token_hex(12)


def arguments_text(call: Call) -> str:
    """Return a call's arguments as JSON."""
    return json.dumps(call.arguments, ensure_ascii=False)
