"""Chat messages in their usual layouts, brought to OpenAI's."""

import re
from typing import Any

from ninefold.envs.reading.values import Row, nested

_ROLES = {"human": "user", "gpt": "assistant", "developer": "system", "function": "tool", "observation": "tool"}
_THINKING = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)


def listed_messages(value: Any) -> list[Any]:
    """The value, if it is a list of messages."""
    if isinstance(value := nested(value), list) and all(
        isinstance(m, dict) and {"role", "from"} & set(m) for m in value
    ):
        return list(value)
    return []


def plain_message(raw: Row) -> Row:
    role, content = raw.get("role", raw.get("from")), raw.get("content", raw.get("value"))
    role = _ROLES.get(role.strip().lower(), role.strip().lower()) if isinstance(role, str) else None
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("a message has a part that is not text")
        content = "".join(part["text"] for part in content)
    message = raw | {"role": role, "content": str(content) if type(content) in (int, float) else content}
    if role == "function_call" or raw.get("function_call"):
        calls = nested(content if role == "function_call" else raw["function_call"])
        message |= {"role": "assistant", "tool_calls": calls if isinstance(calls, list) else [calls]}
        message["content"] = None if role == "function_call" else content
    if role == "assistant" and isinstance(content, str) and (parts := _THINKING.fullmatch(content)):
        message |= {"reasoning_content": parts[1].strip(), "content": parts[2]}
    return message
