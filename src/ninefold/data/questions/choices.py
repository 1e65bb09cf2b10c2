"""The choices of a multiple-choice row, from any of their usual layouts."""

import functools
import itertools
import re
import string
from dataclasses import dataclass
from typing import Any

from ninefold.core import seeds
from ninefold.data.reading.cells import Row, filled_key, first_key, is_blank, parse_nested, text_field
from ninefold.data.reading.columns import CHOICE_ANSWER, CHOICES, EXACT_ANSWER, REPLY

LETTERS = string.ascii_uppercase
LABELLED = re.compile(r"\s*\(?([A-Za-z]|\d{1,2}(?=[.):]\s)) ?[.):]\s*(\S.*)", re.DOTALL)
"""A choice with its label before it, as in `(B) cod`, `b ) cod` or `2. cod`."""
_CHOICE_COLUMN = re.compile(r"((?:option|choice|answer|op)?_?)([a-z])|((?:option|choice|sol|ending)_?)(\d)")
_DISTRACTOR_COLUMN = re.compile(r"(?:distractor|(?:incorrect|wrong)_answer)(?:s|_?\d)?")
_NUMBER = re.compile(r"-?[\d.]+")
_LABEL_FIELDS = ("label", "key", "letter", "id")
_TEXT_FIELDS = ("text", "value", "content", "option", "choice", "answer")
# The columns of HellaSwag, PIQA and WinoGrande, and the number of their first choice.
_KNOWN_LAYOUTS = (
    ({"ctx", "endings", "label"}, "0"),
    ({"goal", "sol1", "label"}, "0"),
    ({"sentence", "option1", "answer"}, "1"),
)


@dataclass(frozen=True)
class Choices:
    """A row's choices, in the order that they are shown."""

    columns: tuple[str, ...]
    """The columns that they come from."""
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()
    """The row's own label for each, if it has labels."""
    notation: str | None = None
    """How the answer names one, as a value of `data.first_choice`, where the layout makes that certain."""

    def as_prompt(self) -> str:
        """Return the choices as the prompt shows them, with a line such as `(A) owl` for each."""
        return "\n".join(f"({letter}) {text}" for letter, text in zip(LETTERS, self.texts, strict=False))

    def as_answer(self, index: int) -> str:
        """Return one choice as a reference answer, such as `(B) cod`."""
        return " ".join([f"({LETTERS[index]})", *self.texts[index].split()])


def choices_of(row: Row) -> Choices | None:
    """Return the row's choices, or None if it has none."""
    column = filled_key(row, *CHOICES) or _answers_column_of_choices(row)
    if column and row[column] != "[]":
        labels, values = _labels_and_texts(column, row[column])
        return _build_choices(row, (column,), labels, values)
    choice_columns, distractors = _choice_columns(tuple(row))
    if choice_columns and _are_choices(row, choice_columns):
        return _from_columns(row, choice_columns)
    return _from_distractors(row, distractors) if distractors else None


def _answers_column_of_choices(row: Row) -> str | None:
    """Return "answers" if that column holds the choices, as it does where another says which one is right."""
    if "answers" not in row or not isinstance(parse_nested(row["answers"]), list):
        return None
    numbered = any(_NUMBER.fullmatch(str(row.get(column))) for column in ("label", "gold"))
    return "answers" if numbered or filled_key(row, "correct_answer", *CHOICE_ANSWER) else None


def _build_choices(row: Row, columns: tuple[str, ...], labels: list[Any], values: list[Any]) -> Choices:
    if not 2 <= len(values) <= len(LETTERS):
        raise ValueError(_unreadable_message(columns[0]))
    texts = [text_field({columns[0]: value}, columns[0]).strip() for value in values]
    letters = list(LETTERS[: len(texts)])
    numbers = [str(index + 1) for index in range(len(texts))]

    labelled = [match for match in map(LABELLED.fullmatch, texts) if match]
    labels_in_text = [match[1].upper() for match in labelled]
    if labels_in_text in (letters, numbers):
        texts = [match[2] for match in labelled]
        labels = labels or labels_in_text
    labels = [str(label).strip().upper() for label in labels]
    if sorted(labels) == letters:
        # A solution, or a choice such as "both A and B", goes by the row's own letters.
        texts = [texts[labels.index(letter)] for letter in letters]
        labels = letters
    notation = next((first_number for needed, first_number in _KNOWN_LAYOUTS if needed <= row.keys()), None)
    return Choices(columns, tuple(texts), tuple(labels), notation)


def _labels_and_texts(column: str, cell: Any) -> tuple[list[Any], list[Any]]:
    """Return the labels, if there are any, and the texts of the choices that one cell holds."""
    value = parse_nested(cell)
    match value:
        case {"label": list(labels), "text": list(texts)} if len(labels) == len(texts):
            return labels, texts
        case dict() if all(re.fullmatch(r"(?i)(?:(?:option|choice)[ _]?)?(?:[a-z]|\d+)", str(key)) for key in value):
            filled = {str(key): text for key, text in value.items() if not is_blank(text)}
            return [re.sub(r"(?i)^(?:option|choice)[ _]?", "", key) for key in filled], list(filled.values())
        case [dict(first), *_] if all(isinstance(item, dict) for item in value):
            label_field = first_key(first, *_LABEL_FIELDS)
            content_field = first_key(first, *_TEXT_FIELDS)
            if content_field:
                own_labels = [item.get(label_field) for item in value] if label_field else []
                return own_labels, [item.get(content_field) for item in value]
        case list():
            return [], value
        case str() if not value.lstrip().startswith(("[", "{")):
            return [], _split_choices(value)
    raise ValueError(_unreadable_message(column))


def _split_choices(text: str) -> list[str]:
    """Split the choices in one text: at letters that are in order, or else at line ends, or else at bars."""
    text = text.strip()
    is_multiline = "\n" in text
    first_label = re.match(r"(\(?)([Aa])( ?[.):])", text)
    if first_label is None:
        parts = text.split("\n" if is_multiline else "|")
        return [part.strip() for part in parts if part.strip()]

    opening, first_letter, closing = first_label.groups()
    letters = LETTERS if first_letter == "A" else LETTERS.lower()
    boundary = r"(?<=\n)" if is_multiline else r"(?<=[\s,;|])"
    starts = [0]
    for letter in letters[1:]:
        # Only a label in the first one's style counts, since a choice may mention another's letter.
        label = re.compile(boundary + re.escape(opening + letter + closing)).search(text, starts[-1])
        if label is None:
            break
        starts.append(label.start())
    return [text[start:end].rstrip(" \t\n,;|") for start, end in itertools.pairwise([*starts, len(text)])]


@functools.lru_cache(maxsize=256)
def _choice_columns(names: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the columns that hold one choice each, in order, and those that hold wrong answers."""
    series: dict[str, dict[str, str]] = {}
    for match in filter(None, map(_CHOICE_COLUMN.fullmatch, names)):
        prefix = match[1] or match[3] or ""
        letter_or_digit = match[2] or match[4]
        series.setdefault(prefix, {})[letter_or_digit] = match[0]
    distractors = tuple(filter(_DISTRACTOR_COLUMN.fullmatch, names))
    for columns in series.values():
        for order in (string.ascii_lowercase, string.digits, string.digits[1:]):
            suffixes = list(itertools.takewhile(columns.__contains__, order))
            if len(suffixes) > 1:
                return tuple(columns[suffix] for suffix in suffixes), distractors
    return (), distractors


def _are_choices(row: Row, columns: tuple[str, ...]) -> bool:
    """Whether a series of columns holds choices. `a` and `b` may be what a generated question was made from."""
    column = first_key(row, *EXACT_ANSWER, *CHOICE_ANSWER, "target", "gold", "label", "solution", *REPLY)
    if column is None:
        return False
    if columns[0] != "a" or len(columns) > 3:
        return True
    answer = str(row[column]).strip()
    cells = [str(row[name]).strip() for name in columns]
    if answer.strip("().").lower() in columns:
        return True
    return not all(map(_NUMBER.fullmatch, cells)) and (answer in cells or answer in ("0", "1", "2", "3"))


def _from_columns(row: Row, columns: tuple[str, ...]) -> Choices | None:
    values = [row[column] for column in columns]
    while values and is_blank(values[-1]):
        values.pop()
    return _build_choices(row, columns, [], values) if values else None


def _from_distractors(row: Row, columns: tuple[str, ...]) -> Choices | None:
    """Return the right answer and the wrong ones beside it as shuffled choices."""
    answer_key = filled_key(row, *EXACT_ANSWER)
    wrong = []
    for column in columns:
        cell = parse_nested(row[column]) if column.endswith("s") else [row[column]]
        if not isinstance(cell, list):
            return None
        wrong += [text_field({column: value}, column).strip() for value in cell if not is_blank(value)]
    if answer_key is None or not 0 < len(wrong) < len(LETTERS):
        return None
    right = text_field(row, answer_key).strip()
    # The order must not tell the answer, and must be the same on every reading.
    texts = sorted({right, *wrong}, key=lambda text: seeds.derive(text, *sorted(wrong), right))
    return Choices(columns, tuple(texts), notation="text")


def _unreadable_message(column: str) -> str:
    return (
        f"`{column}` must hold from 2 to {len(LETTERS)} choices, as a list, a mapping from letters or lettered text; "
        f"map others with data.columns.choices=NAME, or set data.ignore_columns=[{column}]"
    )
