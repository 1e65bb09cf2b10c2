"""Converting one chat message, in any of the usual layouts, to OpenAI's."""

import json
import re
from typing import Any

from ninefold.data.reading.cells import Row, first_key, parse_nested

_ROLE_ALIASES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "model", "ai", "bot", "chatgpt"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call", "tool_calls"), "call"),
    **dict.fromkeys(
        ("function", "function_response", "observation", "ipython", "tool_response", "tool_result"), "tool"
    ),
    "developer": "system",
}
_THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")
_THINKING = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)
# Some chat templates write the opening tag themselves, so it is missing from the replies that were recorded.
_THINKING_WITHOUT_OPENING = re.compile(r"(?!.*<think>)(.*?)</think>[ \t]*\n\s*(.*)", re.DOTALL)

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_THINKING_PARTS = ("thinking", "reasoning", "reasoning_text")
_CALL_PARTS = ("tool_use", "tool_call", "function_call")
_RESULT_PARTS = ("tool_result", "tool_response")
_MEDIA = re.compile(r"(input_)?(image|img|audio|video)s?(_?(url|path|file|bytes|base64|data|name)s?)?")


def as_message_list(value: Any) -> list[Any]:
    """Return the messages of a cell that is a list of them, or else an empty list."""
    value = parse_nested(value)
    if isinstance(value, list) and all(isinstance(item, dict) and {"role", "from"} & set(item) for item in value):
        return list(value)
    return []


def to_openai_message(raw: Row) -> Row:
    """Return a message with OpenAI's `role`, `content`, `reasoning_content` and `tool_calls`, and its other keys.

    Results that a user's message carries as parts, as Anthropic's do, are messages in `tool_results`.
    """
    refuse_media(raw)
    role = _role_of(raw)
    content = _first_value(raw, "content", "value", "text", "parts", "refusal")
    calls = [call for key in ("tool_calls", "function_call", "function_calls") for call in as_list(raw.get(key))]
    message: Row = raw | {"role": role, "content": content, "tool_calls": calls}
    message["reasoning_content"] = next((raw[key] for key in _THINKING_KEYS if raw.get(key)), None)

    if role == "call":
        message |= {"role": "assistant", "content": None, "tool_calls": calls or as_list(content)}
    elif role == "tool":
        message["content"] = None if content is None else result_text(content)
    elif isinstance(content, list | dict):
        _add_parts(message, as_list(content))
    elif type(content) in (int, float):
        message["content"] = str(content)

    if role == "assistant" and isinstance(message["content"], str):
        tagged = _THINKING.fullmatch(message["content"]) or _THINKING_WITHOUT_OPENING.fullmatch(message["content"])
        if tagged:
            _add_thinking(message, tagged[1].strip())
            message["content"] = tagged[2]
    return message


def is_user_message(raw: Row) -> bool:
    """Whether a message, in any layout, is the user's."""
    return _role_of(raw) == "user"


def result_text(content: Any) -> str:
    """Return a tool's result as text: that of its text parts, or else its JSON."""
    if isinstance(content, str):
        return content
    if not (isinstance(content, list) and content and all(map(_is_part, content))):
        return json.dumps(content, ensure_ascii=False, default=str)
    message: Row = {"role": "tool"}
    _add_parts(message, content)
    return str(message["content"])


def refuse_media(record: Row) -> None:
    """Refuse a row, a message or a part that still has media once its pictures are read. Its text would mislead."""
    for key, value in record.items():
        if _MEDIA.fullmatch(str(key)) and not is_empty(value):
            raise ValueError(
                f"`{key}` is not empty, and only text and pictures can be trained on: no audio or video. "
                "A picture goes in `image`, in `images` or in a message's parts, as a path, base64 or bytes"
            )


def is_empty(value: Any) -> bool:
    """Whether a cell holds nothing. Unlike with `is_blank`, that includes 0, false, and `[]` written as text."""
    value = parse_nested(value)
    if isinstance(value, dict | list):
        return all(map(is_empty, value.values() if isinstance(value, dict) else value))
    return not (value.strip() if isinstance(value, str) else value)


def as_list(value: Any) -> list[Any]:
    """Return a new list of the items in a cell, which may hold one, or a list, or either as JSON."""
    value = parse_nested(value)
    if isinstance(value, list):
        return list(value)
    return [value] if value else []


def _role_of(raw: Row) -> str | None:
    role = _first_value(raw, "role", "from")
    role = role.strip().lower() if isinstance(role, str) else None
    return _ROLE_ALIASES.get(role or "", role)


def _first_value(record: Row, *keys: str) -> Any:
    return record.get(first_key(record, *keys) or "")


def _is_part(item: Any) -> bool:
    """Whether an item of a tool's result is a content part, rather than a record of the tool's own."""
    if not isinstance(item, dict):
        return False
    keys = {key for key, value in item.items() if value is not None}
    kind = str(item.get("type"))
    is_text = kind in _TEXT_PARTS and keys <= {"type", "text", "value", "cache_control", "annotations", "citations"}
    return is_text or _MEDIA.fullmatch(kind) is not None


def _add_parts(message: Row, parts: list[Any]) -> None:
    """Sort content parts into the message's text, thinking, tool calls and tool results."""
    texts = []
    for raw_part in parts:
        part = raw_part if isinstance(raw_part, dict) else {"text": raw_part}
        refuse_media(part)
        kind = part.get("type") or "text"
        if part.get("thought") is True:
            kind = "thinking"
        if kind in _TEXT_PARTS:
            texts.append(_part_text(part, kind))
        elif kind in _THINKING_PARTS and message["role"] == "assistant":
            _add_thinking(message, _part_text(part, kind))
        elif kind in _CALL_PARTS and message["role"] == "assistant":
            message["tool_calls"] += as_list(_first_value(part, "value", "tool_call") or part)
        elif kind in _RESULT_PARTS and message["role"] == "user":
            message["tool_results"] = [*message.get("tool_results", []), _result_message(part)]
        else:
            raise ValueError(f"a message has a part that is not text, of type {kind!r:.40}")
    message["content"] = "".join(texts)


def _part_text(part: Row, kind: str) -> str:
    text = _first_value(part, "text", "value", kind, "content")
    if not isinstance(text, str):
        raise ValueError("a message has a part that is not text")
    return text


def _result_message(part: Row) -> Row:
    content = _first_value(part, "content", "value")
    text = "" if content is None else result_text(content)
    if part.get("is_error") and "error" not in text.lower():
        text = f"Error: {text}"
    call_id = _first_value(part, "tool_use_id", "tool_call_id")
    return {"role": "tool", "content": text, "tool_call_id": call_id, "name": part.get("name")}


def _add_thinking(message: Row, thinking: str) -> None:
    earlier = message["reasoning_content"]
    if not earlier:
        message["reasoning_content"] = thinking
    elif isinstance(earlier, str) and thinking.strip() not in ("", earlier.strip()):
        message["reasoning_content"] = f"{earlier}\n\n{thinking}"
