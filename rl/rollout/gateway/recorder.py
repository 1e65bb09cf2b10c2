"""Turning an outside agent's requests into segments, in which each sampled token is trained exactly once."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ninefold.harnesses.chat.native import NativeChat, ToolSpec
from ninefold.harnesses.messages import Message
from ninefold.harnesses.tokens.segments import Segment


class _Exchange(NamedTuple):
    """A request with its reply, whose token ids are `segments[segment].tokens[:end]`."""

    segment: int
    end: int


@dataclass(frozen=True)
class Context:
    """A request as token ids, up to the first token of its reply."""

    tokens: list[int]
    segment: int | None
    """The segment that these tokens continue. With None, they need a new one."""
    digest: bytes
    """Of the request's tools and messages."""


class Recorder:
    """Keeps the segments of an episode that is made of requests.

    An agent sends its whole history each time, as text. Where that begins with an earlier exchange, the exchange's
    stored ids are used, and only the messages after it are rendered. If the exchange is the end of its segment, the
    segment grows. Any other request starts a new segment, in which all that was sampled before is only context.
    """

    def __init__(self, chat: NativeChat, effort_message: str, segments: list[Segment]) -> None:
        self._chat = chat
        self._effort_message = effort_message
        self._segments = segments
        self._exchanges: dict[bytes, _Exchange] = {}
        """By the digest of their tools, messages and reply."""

    def render(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Context:
        """Encode a request, and record nothing. Raises TemplateError if the chat template refuses it."""
        digests = [_digest(b"", list(tools))]
        for message in messages:
            digests.append(_digest(digests[-1], _content(message)))

        for known in range(len(messages), 0, -1):
            exchange = self._exchanges.get(digests[known])
            if exchange:
                stored = self._segments[exchange.segment].tokens
                tokens = stored[: exchange.end] + self._following(messages[known - 1], messages[known:])
                continued = exchange.segment if exchange.end == len(stored) else None
                return Context(tokens, continued, digests[-1])
        return Context(self._chat.prompt(self._with_effort(messages), tools), None, digests[-1])

    def begin_turn(self, context: Context) -> int:
        """Write a context into its segment. Return the segment's index, for the reply to be sampled onto it."""
        index = context.segment
        if index is None:
            index = len(self._segments)
            self._segments.append(Segment())
        segment = self._segments[index]
        segment.add(context.tokens[len(segment.tokens) :])
        return index

    def end_turn(self, context: Context, index: int, reply: Message) -> None:
        """Remember a whole turn, which now ends its segment, by the reply that the agent is given for it."""
        digest = _digest(context.digest, _content(reply))
        self._exchanges[digest] = _Exchange(index, len(self._segments[index].tokens))

    def _following(self, turn: Message, messages: Sequence[Message]) -> list[int]:
        """Encode the messages after a stored turn. Among them may be turns that the agent wrote or edited."""
        tokens: list[int] = []
        observed: list[Message] = []
        for message in messages:
            if message.role == "assistant":
                tokens += self._chat.observation(turn, observed) + self._chat.turn(message)
                turn = message
                observed = []
            else:
                observed.append(message)
        return tokens + self._chat.observation(turn, observed)

    def _with_effort(self, messages: Sequence[Message]) -> list[Message]:
        """Make the effort message the system prompt's last paragraph."""
        end = next((place for place, message in enumerate(messages) if message.role != "system"), len(messages))
        return [*messages[:end], Message("system", self._effort_message), *messages[end:]]


def _content(message: Message) -> list[Any]:
    """What a message is matched on. Agents drop thinking, trim replies and write a call's arguments anew."""
    text = message.text.strip() if message.role == "assistant" else message.text
    # JavaScript writes 1.0 as 1.
    calls = json.loads(json.dumps([[call.name, call.arguments] for call in message.calls]), parse_float=_number)
    return [message.role, text, calls]


def _number(text: str) -> float:
    value = float(text)
    return int(value) if value.is_integer() else value


def _digest(before: bytes, content: Any) -> bytes:
    return hashlib.sha256(before + json.dumps(content, sort_keys=True).encode()).digest()
