"""A user's cold-start conversations, with `tools` if they make calls."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

from ninefold.data.conversation_rows import chat_of
from ninefold.data.reading.values import Row
from ninefold.envs.types import Call, Tool
from ninefold.harnesses.formats import FORMATS
from ninefold.harnesses.harness import Harness, ToolStyle
from ninefold.harnesses.messages import Opening, ToolResult, said
from ninefold.harnesses.prompts import tool_section
from ninefold.harnesses.recorded_tools import in_call_order, read_call, read_tools
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tokens.segments import Kind, Segment
from ninefold.harnesses.tools.toolbox import Toolbox


@dataclass(frozen=True)
class Message:
    role: str
    text: str
    thinking: str | None = None
    calls: tuple[Call, ...] = ()
    trained: bool = True
    """False for a reply that is only context, such as one with OpenAI's `weight: 0`."""


@dataclass(frozen=True)
class Conversation:
    system: str
    messages: tuple[Message, ...]
    """From the user's first to the assistant's last."""
    tools: tuple[Tool, ...]

    @property
    def trainable(self) -> bool:
        """Whether any turn is trained. None is in a row whose reply was rejected."""
        turns = itertools.groupby(self.messages, lambda message: message.role == "assistant")
        return any(is_reply and all(message.trained for message in turn) for is_reply, turn in turns)

    def segment(self, harness: Harness, renderer: Renderer, effort: str) -> Segment:
        """Under the harness's prompt and call format alone: the conversation's own text names its tools."""
        plain = replace(harness, tools=ToolStyle())
        parts = [self.system, plain.prompt, *tool_section(plain, Toolbox(plain.tools, self.tools)), effort]
        first, *sides = (list(run) for _, run in itertools.groupby(self.messages, lambda m: m.role == "assistant"))
        segment, calls, format = Segment(), list[Call](), FORMATS[harness.format]
        segment.add(renderer.opening(Opening("\n\n".join(filter(None, parts)), "\n\n".join(m.text for m in first))))
        for side in sides:
            if side[0].role == "assistant":
                calls = [call for message in side for call in message.calls]
                pieces = [piece for message in side for piece in said(message.text, message.thinking)]
                kind = Kind.ANSWER if all(message.trained for message in side) else Kind.CONTEXT
                given, trained = renderer.shown_turn((*pieces, *format.render(calls)))
                segment.add(given)
                segment.add(trained, kind)
            else:
                names = (call.name for call in calls)
                results = [ToolResult(next(names, ""), message.text) for message in side if message.role == "tool"]
                words = "\n\n".join(message.text for message in side if message.role == "user")
                segment.add(renderer.observation((*format.results(results), words)))
        return segment


def conversation_from_row(row: dict[str, Any]) -> Conversation:
    """Raises ValueError for a row that cannot be read. One with nothing to train is read, and is not `trainable`."""
    chat = chat_of(row)
    systems = [raw["content"] for raw in itertools.takewhile(lambda raw: raw["role"] == "system", chat.messages)]
    listed = _through_last_reply(chat.messages[len(systems) :])
    if not listed or listed[0]["role"] != "user" or any(raw["role"] == "system" for raw in listed):
        raise ValueError("`messages` needs any system messages first, then a user's, and later an assistant's")
    system = "\n\n".join(dict.fromkeys(filter(None, systems)))
    return Conversation(system, tuple(map(_message, in_call_order(listed))), read_tools(chat.tools))


def _through_last_reply(listed: list[Row]) -> list[Row]:
    """The messages up to the last turn that is trained, or up to the last reply if none is."""
    turns = [list(run) for _, run in itertools.groupby(listed, lambda raw: raw["role"] == "assistant")]
    replies = [index for index, turn in enumerate(turns) if turn[0]["role"] == "assistant"]
    trained = [index for index in replies if all(raw["trained"] for raw in turns[index])]
    last = max(trained or replies, default=-1)
    return [raw for turn in turns[: last + 1] for raw in turn]


def _message(raw: Row) -> Message:
    calls = tuple(map(read_call, raw["tool_calls"]))
    return Message(raw["role"], raw["content"], raw["reasoning_content"] or None, calls, raw["trained"])
