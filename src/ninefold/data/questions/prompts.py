"""Building the prompt of a question's row, in any of the usual layouts."""

import re
from typing import NamedTuple

from ninefold.data.messages import as_message_list, to_openai_message
from ninefold.data.questions.choice_notation import ChoiceNotation, interpretations_of
from ninefold.data.questions.choices import Choices, choices_of
from ninefold.data.questions.passages import passages_of
from ninefold.data.reading.cells import Row, filled_key, first_key, parse_nested, text_field
from ninefold.data.reading.columns import ANSWER, MESSAGES, QUESTION, STEM, SYSTEM

_COLUMN_OF_ROLE = {"system": "system", "user": "question", "assistant": "completion"}


class Prompt(NamedTuple):
    """The text that a row shows to the model."""

    parts: dict[str, str]
    """Each paragraph, by the column that it comes from."""
    column: str
    """The column of the question itself."""
    choices: Choices | None

    @property
    def question(self) -> str:
        return self.parts[self.column]

    def text(self, *without: str) -> str:
        """Join the paragraphs, leaving out those of the columns in `without`."""
        return "\n\n".join(part.strip() for column, part in self.parts.items() if column not in without)


def with_plain_columns(row: Row) -> Row:
    """Return the row with plain columns in place of verl's layout, one exchange of messages, or ARC's nesting."""
    row = with_ground_truth(row)
    if isinstance(row.get("question"), dict) and row["question"].keys() == {"stem", "choices"}:
        return row | {"question": row["question"]["stem"], "choices": row["question"]["choices"]}
    key = first_key(row, *MESSAGES, "prompt")
    if key is None:
        return row
    raw_messages = as_message_list(row[key]) + as_message_list(row.get("completion"))
    if not raw_messages:
        return row

    messages = list(map(to_openai_message, raw_messages))
    roles = " ".join(str(message["role"]) for message in messages)
    texts = {message["role"]: message.get("content") for message in messages}
    is_one_exchange = re.fullmatch("(system )?user( assistant)?", roles)
    if not is_one_exchange or not all(isinstance(text, str) for text in texts.values()):
        raise ValueError("a task is one user message, and perhaps its answer; longer conversations are for data.sft")

    columns = {_COLUMN_OF_ROLE[role]: text for role, text in texts.items()}
    if "system" in columns and row.get("system") and row["system"] != columns["system"]:
        columns["system"] = f"{text_field(row, 'system')}\n\n{columns['system']}"
    thinking = messages[-1].get("reasoning_content")
    if thinking:
        columns["reasoning_content"] = thinking
    return {name: row[name] for name in row if name != key} | columns


def prompt_of(row: Row) -> Prompt:
    """Return a row's question, with the system message, passages, choices and unit that go with it."""
    choices = choices_of(row)
    column = first_key(row, *QUESTION) or (choices and first_key(row, *STEM)) or "question"
    question = text_field(row, column)
    parts = {}
    system = system_of(row)
    if system:
        parts["system"] = system
    if column != "instruction" and _is_separate_text(question, row.get("instruction")):
        parts["instruction"] = row["instruction"]
    parts |= passages_of(row, question)
    parts[column] = question
    if column != "input" and row.get("input"):
        parts["input"] = text_field(row, "input")
    if choices:
        parts[choices.columns[0]] = choices.as_prompt()
    unit_key = filled_key(row, "unit", "units")
    if unit_key and isinstance(row[unit_key], str):
        parts[unit_key] = f"Unit: {row[unit_key].strip()}"
    return Prompt(parts, column, choices)


def question_of(row: Row) -> str:
    """Return the row's user message."""
    return prompt_of(row).text("system")


def system_of(row: Row) -> str:
    """Return the row's system message, or ""."""
    texts = [text_field(row, column).strip() for column in SYSTEM if filled_key(row, column)]
    return "\n\n".join(dict.fromkeys(texts))


def answer_of(row: Row) -> str:
    """Return a row's answer, without looking at the rest of its file. A choice is returned as it is shown."""
    answer = text_field(row, *ANSWER).strip()
    choices = choices_of(row)
    if choices is None:
        return answer
    interpretations = interpretations_of(answer, choices)
    notation = ChoiceNotation(None, lambda: [interpretations])
    try:
        return choices.as_answer(notation.index("answer", answer, choices, interpretations))
    except ValueError:
        raise ValueError(
            f"the answer {answer[:40]!r} must be the letter of one choice, or its text; write the letter in the file, "
            "with A for the first choice (data.first_choice reads numbers in task files, and not in data.sft)"
        ) from None


def _is_separate_text(question: str, text: object) -> bool:
    """Whether a cell is text that neither holds the question nor is part of it."""
    return isinstance(text, str) and text.strip() not in question and question.strip() not in text


def with_ground_truth(row: Row) -> Row:
    """Return the row with verl's `reward_model.ground_truth` as a column."""
    reward_model = parse_nested(row.get("reward_model"))
    if isinstance(reward_model, dict) and "ground_truth" in reward_model:
        return {"ground_truth": reward_model["ground_truth"]} | row
    return row
