"""A user's SFT conversations: reading one from a row, and rendering it to tokens under a harness."""

import contextlib
import itertools
from dataclasses import dataclass, replace
from typing import Any

from ninefold.data.conversations.rows import parse_chat_row
from ninefold.data.pictures.picture import Picture
from ninefold.data.pictures.text import holding, pictures_in
from ninefold.data.reading.cells import Row
from ninefold.envs.types import Call, Tool
from ninefold.harnesses.chat.template import TemplateError
from ninefold.harnesses.chat.turn_formats import turn_format
from ninefold.harnesses.harness import NATIVE, Harness, ToolStyle
from ninefold.harnesses.messages import Message, Opening, ToolResult
from ninefold.harnesses.prompts import join_paragraphs, tool_section
from ninefold.harnesses.recorded_tools import in_call_order, read_call, read_tools
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tokens.segments import Segment, TokenKind
from ninefold.harnesses.tools.toolbox import Toolbox


@dataclass(frozen=True)
class Conversation:
    """A recorded conversation, with the tools that it may call."""

    system: str
    messages: tuple[Message, ...]
    """From the user's first to the assistant's last."""
    tools: tuple[Tool, ...]

    @property
    def trainable(self) -> bool:
        """Whether any assistant turn is trained. None is in a row whose reply was rejected."""
        replies = [turn for turn in self._turns() if turn[0].role == "assistant"]
        return any(map(_is_trained, replies))

    @property
    def pictures(self) -> list[Picture]:
        """The pictures that it shows, in order."""
        return pictures_in("".join([self.system, *(message.text for message in self.messages)]))

    def segment(self, harness: Harness, renderer: Renderer, effort: str) -> Segment:
        """Render the conversation to tokens, with the harness's prompt and call format.

        The harness neither adds tools nor renames them, since the conversation's own text names them.
        One that the model's own format cannot hold, such as parallel calls for Llama 3, is written in Hermes's.
        """
        harness = replace(harness, tools=ToolStyle())
        if harness.format == NATIVE:
            with contextlib.suppress(TemplateError):
                return self._segment(harness, renderer, effort)
            harness = replace(harness, format="hermes")
        return self._segment(harness, renderer, effort)

    def _segment(self, harness: Harness, renderer: Renderer, effort: str) -> Segment:
        turns_format = turn_format(harness.format, renderer)
        toolbox = Toolbox(harness.tools, self.tools)
        system = join_paragraphs([self.system, harness.prompt, tool_section(harness, toolbox), effort])
        first_turn, *turns = self._turns()
        question = "\n\n".join(message.text for message in first_turn)

        segment = Segment()
        segment.add(turns_format.opening(Opening(system, question), toolbox))
        calls: list[Call] = []
        for turn in turns:
            if turn[0].role == "assistant":
                calls = [call for message in turn for call in message.calls]
                prefix, tokens = turns_format.sft_turn(turn)
                segment.add(prefix)
                segment.add(tokens, TokenKind.ANSWER if _is_trained(turn) else TokenKind.CONTEXT)
            else:
                names = (call.name for call in calls)
                results = [ToolResult(next(names, ""), message.text) for message in turn if message.role == "tool"]
                user_text = "\n\n".join(message.text for message in turn if message.role == "user")
                segment.add(turns_format.observation(results, user_text))
        return segment

    def _turns(self) -> list[list[Message]]:
        """Group the messages into runs: the assistant's, and everyone else's."""
        return [list(run) for _, run in itertools.groupby(self.messages, lambda message: message.role == "assistant")]


def conversation_from_row(row: dict[str, Any]) -> Conversation:
    """Read a row of a data file as a conversation, or raise ValueError.

    A row with nothing to train is read too, and is not `trainable`.
    """
    chat = parse_chat_row(row)
    system_messages = list(itertools.takewhile(lambda message: message["role"] == "system", chat.messages))
    messages = _through_last_reply(chat.messages[len(system_messages) :])
    if not messages or messages[0]["role"] != "user" or any(message["role"] == "system" for message in messages):
        raise ValueError("`messages` needs any system messages first, then a user's, and later an assistant's")
    distinct_systems = dict.fromkeys(message["content"] for message in system_messages)
    system = holding(join_paragraphs(distinct_systems))
    return Conversation(system, tuple(map(_read_message, in_call_order(messages))), read_tools(chat.tools))


def _is_trained(turn: list[Message]) -> bool:
    return all(message.trained for message in turn)


def _through_last_reply(messages: list[Row]) -> list[Row]:
    """Return the messages up to the last assistant turn that is trained, or up to the last one if none is."""
    turns = [list(run) for _, run in itertools.groupby(messages, lambda message: message["role"] == "assistant")]
    replies = [index for index, turn in enumerate(turns) if turn[0]["role"] == "assistant"]
    trained = [index for index in replies if all(message["trained"] for message in turns[index])]
    last = max(trained or replies, default=-1)
    return [message for turn in turns[: last + 1] for message in turn]


def _read_message(raw: Row) -> Message:
    if raw["role"] == "assistant" and pictures_in(raw["content"]):
        raise ValueError("an assistant's message has a picture, and a model writes only text")
    calls = tuple(map(read_call, raw["tool_calls"]))
    return Message(raw["role"], raw["content"], raw["reasoning_content"] or None, calls, raw["trained"])
