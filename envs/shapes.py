"""The usual layouts of a question's row, brought to one: the question, and its answer."""

import re
import string

from ninefold.envs.messages import listed_messages, plain_message
from ninefold.envs.reading.columns import ANSWER, MESSAGES, QUESTION
from ninefold.envs.reading.values import Row, first_key, nested, text_field


def unpacked(row: Row) -> Row:
    """With plain text in place of verl's layout, or of a conversation of one exchange."""
    row, key = with_ground_truth(row), first_key(row, *MESSAGES, "prompt")
    if key is None or not (listed := listed_messages(row[key]) + listed_messages(row.get("completion"))):
        return row
    messages = list(map(plain_message, listed))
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


def with_ground_truth(row: Row) -> Row:
    if isinstance(verl := nested(row.get("reward_model")), dict) and "ground_truth" in verl:
        return {"ground_truth": verl["ground_truth"]} | row
    return row
