"""A user's cold-start conversations, with `tools` if they make calls."""

import itertools
import json
from dataclasses import dataclass, replace
from typing import Any

from ninefold.envs.conversation_rows import messages_of
from ninefold.envs.reading.values import check_json, nested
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
    trained: bool = True
    """False for OpenAI's `weight: 0`."""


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
                kind = Kind.ANSWER if all(message.trained for message in side) else Kind.CONTEXT
                given, trained = codec.shown_turn((*pieces, *format.render(calls)))
                segment.add(given)
                segment.add(trained, kind)
            else:
                names = (call.name for call in calls)
                results = [Result(next(names, ""), message.text) for message in side if message.role == "tool"]
                words = "\n\n".join(message.text for message in side if message.role == "user")
                segment.add(codec.observation((*format.results(results), words)))
        return segment


def conversation_from_row(row: dict[str, Any]) -> Conversation:
    if not isinstance(tools := nested(row.get("tools") or row.get("functions")) or [], list):
        raise ValueError("`tools` must be a list")
    messages = [_message(index, raw) for index, raw in enumerate(messages_of(row))]
    systems = [message.text for message in itertools.takewhile(lambda message: message.role == "system", messages)]
    del messages[: len(systems)]
    # What follows the last assistant message holds nothing to train on.
    while messages and not (messages[-1].role == "assistant" and messages[-1].trained):
        messages.pop()
    if not messages or messages[0].role != "user" or any(message.role == "system" for message in messages):
        raise ValueError("`messages` needs any system messages first, then a user's, and later an assistant's")
    return Conversation("\n\n".join(dict.fromkeys(systems)), tuple(messages), tuple(map(_tool, tools)))


def _message(index: int, raw: Any) -> Message:
    if not isinstance(raw, dict) or raw.get("role") not in _ROLES:
        raise ValueError(f"message {index} needs a `role` among {', '.join(_ROLES)}")
    text, calls = raw.get("content"), nested(raw.get("tool_calls")) or []
    thinking = raw.get("reasoning_content") or raw.get("reasoning") or raw.get("thinking")
    if not isinstance(text, str | None) or not isinstance(thinking, str | None) or not isinstance(calls, list):
        raise ValueError(f"message {index}: `content` and `reasoning_content` must be text, and `tool_calls` a list")
    if text is None and not calls:
        raise ValueError(f"message {index} has no `content`")
    made = tuple(_call(index, call) for call in calls)
    return Message(raw["role"], text or "", thinking, made, raw.get("weight") != 0)


def _function(raw: Any) -> Any:
    """ShareGPT's calls and tools are not wrapped in `function`."""
    return raw.get("function", raw) if isinstance(raw, dict) else None


def _call(index: int, raw: Any) -> Call:
    match _function(raw):
        case {"name": str(name)} as function:
            arguments = function.get("arguments") or {}
            try:
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            except (json.JSONDecodeError, RecursionError):
                arguments = None
            if isinstance(arguments, dict):
                check_json(arguments)
                return Call(name, arguments)
    raise ValueError(f"message {index}: a tool call needs `function.name`, and a JSON object in `function.arguments`")


def _tool(raw: Any) -> Tool:
    match _function(raw):
        case {"name": str(name)} as function if isinstance(schema := nested(function.get("parameters")) or {}, dict):
            parameters, required = schema.get("properties") or {}, schema.get("required") or []
            if isinstance(parameters, dict):
                # JSON that came out of Arrow has a null for each parameter of the other tools.
                parameters = {key: part for key, part in parameters.items() if part is not None}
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
