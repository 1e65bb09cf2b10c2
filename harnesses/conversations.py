"""A user's cold-start conversations: OpenAI `messages`, with `tools` if they make calls."""

import itertools
import json
from dataclasses import dataclass, replace
from typing import Any

from ninefold.envs.jsonl import check_json
from ninefold.envs.types import Call, Tool
from ninefold.harnesses.formats import FORMATS
from ninefold.harnesses.harness import Harness, ToolStyle
from ninefold.harnesses.messages import Opening, Result, said
from ninefold.harnesses.prompts import tool_section
from ninefold.harnesses.tokens.codec import Codec
from ninefold.harnesses.tokens.segments import Kind, Segment
from ninefold.harnesses.tools.toolbox import Toolbox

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

    def segment(self, harness: Harness, codec: Codec, effort: str) -> Segment:
        """Under the harness's prompt and call format alone: the conversation's own text names its tools."""
        plain = replace(harness, tools=ToolStyle())
        parts = [self.system, plain.prompt, *tool_section(plain, Toolbox(plain.tools, self.tools)), effort]
        first, *sides = (list(run) for _, run in itertools.groupby(self.messages, lambda m: m.role == "assistant"))
        segment, calls, format = Segment(), list[Call](), FORMATS[harness.format]
        segment.add(codec.opening(Opening("\n\n".join(filter(None, parts)), "\n\n".join(m.text for m in first))))
        for side in sides:
            if side[0].role == "assistant":
                calls = [call for message in side for call in message.calls]
                pieces = [piece for message in side for piece in said(message.text, message.thinking)]
                segment.add(codec.turn((*pieces, *format.render(calls))), Kind.ANSWER)
            else:
                names = (call.name for call in calls)
                results = [Result(next(names, ""), message.text) for message in side if message.role == "tool"]
                words = "\n\n".join(message.text for message in side if message.role == "user")
                segment.add(codec.observation((*format.results(results), words)))
        return segment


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
            if shaped and all(map(_is_schema, parameters.values())):
                optional = tuple(key for key in parameters if key not in required)
                return Tool(name, str(function.get("description", "")), parameters, optional)
    raise ValueError("each of `tools` needs `function.name`, and a JSON schema in `function.parameters`")


def _is_schema(raw: Any) -> bool:
    if not isinstance(raw, dict) or not isinstance(parts := raw.get("properties", {}), dict):
        return False
    required, items = raw.get("required", []), [raw["items"]] if isinstance(raw.get("items"), dict) else []
    listed = isinstance(raw.get("enum", []), list) and isinstance(required, list)
    return listed and all(isinstance(key, str) for key in required) and all(map(_is_schema, [*parts.values(), *items]))
