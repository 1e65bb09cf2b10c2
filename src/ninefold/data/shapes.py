"""The usual layouts of a question's row, brought to one prompt."""

import re
from typing import NamedTuple

from ninefold.data.layouts.choices import Choices, choices_of
from ninefold.data.layouts.notation import Notation, readings_of
from ninefold.data.layouts.stories import stories_of
from ninefold.data.messages import listed_messages, plain_message
from ninefold.data.reading.columns import ANSWER, MESSAGES, QUESTION, STEM, SYSTEM
from ninefold.data.reading.values import Row, filled_key, first_key, nested, text_field

_COLUMN_OF_ROLE = {"system": "system", "user": "question", "assistant": "completion"}


class Prompt(NamedTuple):
    """What a row shows."""

    parts: dict[str, str]
    """Each paragraph, by the column that it comes from."""
    column: str
    """The question's own."""
    choices: Choices | None

    @property
    def question(self) -> str:
        return self.parts[self.column]

    def text(self, *without: str) -> str:
        return "\n\n".join(part.strip() for column, part in self.parts.items() if column not in without)


def unpacked(row: Row) -> Row:
    """The row with plain text in place of verl's layout, a conversation of one exchange, or ARC's nested question."""
    row = with_ground_truth(row)
    if isinstance(row.get("question"), dict) and row["question"].keys() == {"stem", "choices"}:
        return row | {"question": row["question"]["stem"], "choices": row["question"]["choices"]}
    key = first_key(row, *MESSAGES, "prompt")
    if key is None or not (listed := listed_messages(row[key]) + listed_messages(row.get("completion"))):
        return row
    messages = list(map(plain_message, listed))
    roles = " ".join(str(message["role"]) for message in messages)
    texts = {message["role"]: message.get("content") for message in messages}
    if not re.fullmatch("(system )?user( assistant)?", roles) or not all(isinstance(t, str) for t in texts.values()):
        raise ValueError("a task is one user message, and perhaps its answer; longer conversations are for data.sft")
    columns = {_COLUMN_OF_ROLE[role]: text for role, text in texts.items()}
    if "system" in columns and row.get("system") and row["system"] != columns["system"]:
        columns["system"] = f"{text_field(row, 'system')}\n\n{columns['system']}"
    if thinking := messages[-1].get("reasoning_content"):
        columns["reasoning_content"] = thinking
    return {name: row[name] for name in row if name != key} | columns


def prompt_of(row: Row) -> Prompt:
    """The question, with all that the row gives to go with it."""
    choices = choices_of(row)
    column = first_key(row, *QUESTION) or (choices and first_key(row, *STEM)) or "question"
    question = text_field(row, column)
    parts = {}
    if system := system_of(row):
        parts["system"] = system
    if column != "instruction" and _adds_to(question, row.get("instruction")):
        parts["instruction"] = row["instruction"]
    parts |= stories_of(row, question)
    parts[column] = question
    if column != "input" and row.get("input"):
        parts["input"] = text_field(row, "input")
    if choices:
        parts[choices.columns[0]] = choices.shown()
    if (unit := filled_key(row, "unit", "units")) and isinstance(row[unit], str):
        parts[unit] = f"Unit: {row[unit].strip()}"
    return Prompt(parts, column, choices)


def question_of(row: Row) -> str:
    """The row's user message."""
    return prompt_of(row).text("system")


def system_of(row: Row) -> str:
    """The row's system message, or no text."""
    texts = [text_field(row, column).strip() for column in SYSTEM if filled_key(row, column)]
    return "\n\n".join(dict.fromkeys(texts))


def answer_of(row: Row) -> str:
    """The answer of a row that is read by itself. Where there are choices, the right one as it is shown."""
    answer = text_field(row, *ANSWER).strip()
    choices = choices_of(row)
    if choices is None:
        return answer
    readings = readings_of(answer, choices)
    notation = Notation(None, lambda: [readings])
    try:
        return choices.as_answer(notation.index("answer", answer, choices, readings))
    except ValueError:
        raise ValueError(
            f"the answer {answer[:40]!r} must be the letter of one choice, or its text; write the letter in the file, "
            "with A for the first choice (data.first_choice reads numbers in task files, and not in data.sft)"
        ) from None


def _adds_to(question: str, text: object) -> bool:
    return isinstance(text, str) and text.strip() not in question and question.strip() not in text


def with_ground_truth(row: Row) -> Row:
    """The row with verl's `reward_model.ground_truth` as a column."""
    if isinstance(verl := nested(row.get("reward_model")), dict) and "ground_truth" in verl:
        return {"ground_truth": verl["ground_truth"]} | row
    return row
