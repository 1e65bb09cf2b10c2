"""The usual layouts of a conversation's row, brought to a list of OpenAI's messages."""

from typing import Any

from ninefold.envs.messages import listed_messages, plain_message
from ninefold.envs.reading.columns import ANSWER, MESSAGES, QUESTION
from ninefold.envs.reading.values import Row, first_key, nested, text_field
from ninefold.envs.shapes import question_of, with_ground_truth

_WORKED = ("completion", "solution", "response", "output")


def is_conversation(row: Row) -> bool:
    if first_key(row, *MESSAGES):
        return not first_key(row, *ANSWER, "reward_model")
    return first_key(row, *ANSWER) == "completion"


def messages_of(row: Row) -> list[Any]:
    """From OpenAI's layout, ShareGPT's, prompt and completion, or a question and its answer."""
    if key := first_key(row, *MESSAGES):
        if not isinstance(listed := nested(row[key]), list):
            raise ValueError(f"`{key}` must be a list of messages")
    elif first_key(row, *QUESTION):
        row = with_ground_truth(row)
        listed = listed_messages(row.get("prompt")) or [{"role": "user", "content": question_of(row, system=False)}]
        reply, worked = listed_messages(row.get("completion")), [key for key in _WORKED if row.get(key)]
        listed += reply or [{"role": "assistant", "content": text_field(row, *worked, *ANSWER).strip()}]
    else:
        text_field(row, "messages")
    system = [{"role": "system", "content": text_field(row, "system")}] if row.get("system") else []
    return [plain_message(raw) if isinstance(raw, dict) else raw for raw in [*system, *listed]]
