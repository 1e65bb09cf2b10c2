"""The usual layouts of a row, brought to one: a question with its answer, or OpenAI's messages."""

import re
import string
from typing import Any

from ninefold.envs.reading.columns import ANSWER, MESSAGES, QUESTION
from ninefold.envs.reading.values import Row, first_key, nested, text_field

_ROLES = {"human": "user", "gpt": "assistant", "developer": "system", "function": "tool", "observation": "tool"}
_WORKED = ("completion", "solution", "response", "output")
_THINKING = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)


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
        row = _with_ground_truth(row)
        listed = _listed(row.get("prompt")) or [{"role": "user", "content": question_of(row, system=False)}]
        reply, worked = _listed(row.get("completion")), [key for key in _WORKED if row.get(key)]
        listed += reply or [{"role": "assistant", "content": text_field(row, *worked, *ANSWER).strip()}]
    else:
        text_field(row, "messages")
    system = [{"role": "system", "content": text_field(row, "system")}] if row.get("system") else []
    return [_message(raw) if isinstance(raw, dict) else raw for raw in [*system, *listed]]


def unpacked(row: Row) -> Row:
    """With plain text in place of verl's layout, or of a conversation of one exchange."""
    row, key = _with_ground_truth(row), first_key(row, *MESSAGES, "prompt")
    if key is None or not (listed := _listed(row[key]) + _listed(row.get("completion"))):
        return row
    messages = list(map(_message, listed))
    roles = " ".join(str(message["role"]) for message in messages)
    texts = {message["role"]: message.get("content") for message in messages}
    if not re.fullmatch("(system )?user( assistant)?", roles) or not all(isinstance(t, str) for t in texts.values()):
        raise ValueError("a task is one user message, and perhaps its answer; longer conversations are for data.sft")
    names = {"system": "system", "user": "question", "assistant": "completion"}
    return {name: row[name] for name in row if name != key} | {names[role]: text for role, text in texts.items()}


def question_of(row: Row, *, system: bool = True) -> str:
    """With all that the row gives to go with it. Without `system`, it is what a conversation's user would say."""
    parts = [text_field(row, *QUESTION)]
    if first_key(row, *QUESTION) != "input" and row.get("input"):
        parts.append(text_field(row, "input"))
    if choices := _choices(row):
        parts.append("\n".join(f"({letter}) {choice}" for letter, choice in choices.items()))
    before = [text_field(row, key) for key in ["system"] * system + ["context"] if row.get(key)]
    return "\n\n".join(part.strip() for part in [*before, *parts])


def answer_of(row: Row) -> str:
    """Where there are choices, the right one as it is shown."""
    answer = text_field(row, *ANSWER).strip()
    if not (choices := _choices(row)):
        return answer
    readings = {
        letter for letter, choice in choices.items() if answer.casefold() in (letter.lower(), choice.casefold())
    }
    if len(readings) != 1 or type(row[str(first_key(row, *ANSWER))]) is int:
        raise ValueError(f"the answer {answer[:40]!r} must be the letter of one choice, or its text, and not its place")
    (letter,) = readings
    return " ".join([f"({letter})", *choices[letter].split()])


def _choices(row: Row) -> dict[str, str]:
    if not (key := first_key(row, "choices", "options")) or not row[key]:
        return {}
    if not isinstance(choices := nested(row[key]), list) or len(choices) > len(string.ascii_uppercase):
        raise ValueError(f"`{key}` must be a list of up to 26 texts")
    return {letter: text_field({key: text}, key) for letter, text in zip(string.ascii_uppercase, choices, strict=False)}


def _with_ground_truth(row: Row) -> Row:
    if isinstance(verl := nested(row.get("reward_model")), dict) and "ground_truth" in verl:
        return {"ground_truth": verl["ground_truth"]} | row
    return row


def _listed(value: Any) -> list[Any]:
    """The value, if it is a list of messages."""
    if isinstance(value := nested(value), list) and all(
        isinstance(m, dict) and {"role", "from"} & set(m) for m in value
    ):
        return list(value)
    return []


def _message(raw: Row) -> Row:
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
