"""Prompts that are conversations: telling the earlier messages from the one that is to be answered."""

import re
from typing import Any

from ninefold.data.messages import as_message_list, to_openai_message
from ninefold.data.reading.cells import Row, first_key
from ninefold.data.reading.columns import MESSAGES

_ROLES = re.compile(r"(system )?((?:user assistant )*)user (assistant )?")


def without_earlier_messages(row: Row) -> tuple[Row, list[dict[str, Any]]]:
    """Return the row with only its system message and last exchange, and the messages that came between."""
    key = first_key(row, *MESSAGES, "prompt")
    raw = as_message_list(row[key]) if key else []
    if not (key and raw):
        return row, []
    messages = list(map(to_openai_message, raw))
    match = _ROLES.fullmatch("".join(f"{message['role']} " for message in messages))
    if not match or not all(isinstance(each["content"], str) and not each["tool_calls"] for each in messages):
        raise ValueError(
            f"`{key}` must be text messages: perhaps a system message, and then the user's and the assistant's in turn"
        )
    start = 1 if match[1] else 0
    end = start + len(match[2].split())
    earlier = [{"role": message["role"], "content": message["content"]} for message in messages[start:end]]
    return row | {key: raw[:start] + raw[end:]}, earlier
