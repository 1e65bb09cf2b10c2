"""A user's cold-start conversations: OpenAI `messages`, with `tools` if they make calls."""

import itertools
import json
from dataclasses import dataclass, replace
from typing import Any

from ninefold.envs.jsonl import check_json
from ninefold.envs.types import Answer, Call, Tool
from ninefold.harnesses.harness import Harness
from ninefold.harnesses.messages import END_RESULT, RESULT, Pieces, Transcript

_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class Message:
    role: str
    text: str
    thinking: str | None = None
    calls: tuple[Call, ...] = ()


@dataclass(frozen=True)
class Conversation:
    system: str
    messages: tuple[Message, ...]
    """From the user's first to the assistant's last."""
    tools: tuple[Tool, ...]

    def transcript(self, harness: Harness, effort: str) -> Transcript:
        # The conversation's own text mentions its tools by name, so they are not renamed.
        harness = replace(harness, dialect=0)
        first, *sides = (list(run) for _, run in itertools.groupby(self.messages, lambda m: m.role == "assistant"))
        _, opening = harness.start("\n\n".join(message.text for message in first), self.tools, effort)
        if self.system:
            opening = replace(opening, system=f"{self.system}\n\n{opening.system}")
        turns = (tuple(piece for message in side for piece in self._render(message, harness)) for side in sides)
        return Transcript(opening, tuple(turns))

    def _render(self, message: Message, harness: Harness) -> Pieces:
        if message.role == "tool":
            return RESULT, message.text, END_RESULT
        actions: tuple[Call | Answer, ...] = (Answer(message.text, message.thinking), *message.calls)
        return tuple(piece for action in actions for piece in harness.render(action, self.tools))


def conversation_from_row(row: dict[str, Any]) -> Conversation:
    if not isinstance(row.get("messages"), list) or not isinstance(row.get("tools") or [], list):
        raise ValueError("`messages`, and `tools` if present, must be lists")
    messages = [_message(index, raw) for index, raw in enumerate(row["messages"])]
    system = messages.pop(0).text if messages and messages[0].role == "system" else ""
    # What follows the last assistant message holds nothing to train on.
    while messages and messages[-1].role != "assistant":
        messages.pop()
    if not messages or messages[0].role != "user" or any(message.role == "system" for message in messages):
        raise ValueError("`messages` needs at most one system message, then a user's, and later an assistant's")
    return Conversation(system, tuple(messages), tuple(_tool(raw) for raw in row.get("tools") or []))


def _message(index: int, raw: Any) -> Message:
    if not isinstance(raw, dict) or raw.get("role") not in _ROLES:
        raise ValueError(f"message {index} needs a `role` among {', '.join(_ROLES)}")
    text, thinking, calls = raw.get("content"), raw.get("reasoning_content"), raw.get("tool_calls") or []
    if not isinstance(text, str | None) or not isinstance(thinking, str | None) or not isinstance(calls, list):
        raise ValueError(f"message {index}: `content` and `reasoning_content` must be text, and `tool_calls` a list")
    if text is None and not calls:
        raise ValueError(f"message {index} has no `content`")
    return Message(raw["role"], text or "", thinking, tuple(_call(index, call) for call in calls))


def _call(index: int, raw: Any) -> Call:
    match raw:
        case {"function": {"name": str(name), "arguments": arguments}}:
            try:
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            except (json.JSONDecodeError, RecursionError):
                arguments = None
            if isinstance(arguments, dict):
                check_json(arguments)
                return Call(name, arguments)
    raise ValueError(f"message {index}: a tool call needs `function.name`, and a JSON object in `function.arguments`")


def _tool(raw: Any) -> Tool:
    match raw:
        case {"function": {"name": str(name)} as function} if isinstance(function.get("parameters", {}), dict):
            schema = function.get("parameters", {})
            parameters, required = schema.get("properties", {}), schema.get("required", [])
            shaped = isinstance(parameters, dict) and isinstance(required, list)
            if shaped and all(isinstance(value, dict) for value in parameters.values()):
                optional = tuple(key for key in parameters if key not in required)
                return Tool(name, str(function.get("description", "")), parameters, optional)
    raise ValueError("each of `tools` needs `function.name`, and a JSON schema in `function.parameters`")
