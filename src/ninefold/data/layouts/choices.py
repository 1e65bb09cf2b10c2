"""The choices of a multiple-choice row, from any of their usual layouts."""

import functools
import itertools
import re
import string
from dataclasses import dataclass
from typing import Any

from ninefold.core import seeds
from ninefold.data.reading.columns import CHOICE_ANSWER, CHOICES, EXACT_ANSWER, REPLY
from ninefold.data.reading.values import Row, filled_key, first_key, is_blank, nested, text_field

LETTERS = string.ascii_uppercase
LABELLED = re.compile(r"\s*\(?([A-Za-z]|\d{1,2}(?=[.):]\s)) ?[.):]\s*(\S.*)", re.DOTALL)
"""A choice with its label before it, as in `(B) cod`, `b ) cod` or `2. cod`."""
_ONE_TO_A_COLUMN = re.compile(r"((?:option|choice|answer|op)?_?)([a-z])|((?:option|choice|sol|ending)_?)(\d)")
_DISTRACTOR = re.compile(r"(?:distractor|(?:incorrect|wrong)_answer)(?:s|_?\d)?")
_NUMBER = re.compile(r"-?[\d.]+")
_LABEL_FIELDS = ("label", "key", "letter", "id")
_TEXT_FIELDS = ("text", "value", "content", "option", "choice", "answer")
# The columns of HellaSwag, PIQA and WinoGrande, and the number of their first choice.
_PUBLISHED = (
    ({"ctx", "endings", "label"}, "0"),
    ({"goal", "sol1", "label"}, "0"),
    ({"sentence", "option1", "answer"}, "1"),
)


@dataclass(frozen=True)
class Choices:
    """A row's choices, in the order that they are shown."""

    columns: tuple[str, ...]
    """Where they come from."""
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()
    """What the row itself calls each, if anything."""
    notation: str | None = None
    """How the answer names one, as a value of `data.first_choice`, where the layout makes that certain."""

    def shown(self) -> str:
        return "\n".join(f"({letter}) {text}" for letter, text in zip(LETTERS, self.texts, strict=False))

    def as_answer(self, index: int) -> str:
        return " ".join([f"({LETTERS[index]})", *self.texts[index].split()])


def choices_of(row: Row) -> Choices | None:
    """The row's choices, or None if it has none."""
    column = filled_key(row, *CHOICES) or _answers_as_choices(row)
    if column and row[column] != "[]":
        labels, values = _listed(column, row[column])
        return _choices(row, (column,), labels, values)
    in_columns, distractors = _choice_columns(tuple(row))
    if in_columns and _are_choices(row, in_columns):
        return _from_columns(row, in_columns)
    return _from_distractors(row, distractors) if distractors else None


def _answers_as_choices(row: Row) -> str | None:
    """`answers` holds the choices where another column says which one is right."""
    if "answers" not in row or not isinstance(nested(row["answers"]), list):
        return None
    numbered = any(_NUMBER.fullmatch(str(row.get(column))) for column in ("label", "gold"))
    return "answers" if numbered or filled_key(row, "correct_answer", *CHOICE_ANSWER) else None


def _choices(row: Row, columns: tuple[str, ...], labels: list[Any], values: list[Any]) -> Choices:
    if not 2 <= len(values) <= len(LETTERS):
        raise ValueError(_unreadable(columns[0]))
    texts = [text_field({columns[0]: value}, columns[0]).strip() for value in values]
    found = [LABELLED.fullmatch(text) for text in texts]
    written = [match[1].upper() for match in found if match]
    if written in (list(LETTERS[: len(texts)]), [str(number + 1) for number in range(len(texts))]):
        texts = [match[2] for match in found if match]
        labels = labels or written
    names = [str(label).strip().upper() for label in labels]
    if sorted(names) == list(LETTERS[: len(texts)]):
        # A solution, or a choice such as "both A and B", goes by the row's own letters.
        texts = [texts[names.index(letter)] for letter in sorted(names)]
        names.sort()
    notation = next((first for needed, first in _PUBLISHED if needed <= row.keys()), None)
    return Choices(columns, tuple(texts), tuple(names), notation)


def _listed(column: str, cell: Any) -> tuple[list[Any], list[Any]]:
    """The labels, if there are any, and the texts of the choices that one cell holds."""
    value = nested(cell)
    match value:
        case {"label": list(labels), "text": list(texts)} if len(labels) == len(texts):
            return labels, texts
        case dict() if all(re.fullmatch(r"(?i)(?:(?:option|choice)[ _]?)?(?:[a-z]|\d+)", str(key)) for key in value):
            filled = {str(key): text for key, text in value.items() if not is_blank(text)}
            return [re.sub(r"(?i)^(?:option|choice)[ _]?", "", key) for key in filled], list(filled.values())
        case [dict(first), *_] if all(isinstance(item, dict) for item in value):
            label = first_key(first, *_LABEL_FIELDS)
            text = first_key(first, *_TEXT_FIELDS)
            if text:
                return [item.get(label) for item in value] if label else [], [item.get(text) for item in value]
        case list():
            return [], value
        case str() if not value.lstrip().startswith(("[", "{")):
            return [], _split(value)
    raise ValueError(_unreadable(column))


def _split(text: str) -> list[str]:
    """The choices in one text: those that follow letters in order, or else its lines, or the parts between bars."""
    text = text.strip()
    first = re.match(r"(\(?)([Aa])( ?[.):])", text)
    if first is None:
        return [part.strip() for part in text.split("\n" if "\n" in text else "|") if part.strip()]
    starts = [0]
    for letter in LETTERS[1:] if first[2] == "A" else LETTERS[1:].lower():
        # Only a label in the first one's style counts, since a choice may mention another's letter.
        label = re.escape(first[1] + letter + first[3])
        following = re.compile(rf"(?<=\n){label}" if "\n" in text else rf"(?<=[\s,;|]){label}").search(text, starts[-1])
        if following is None:
            break
        starts.append(following.start())
    return [text[start:end].rstrip(" \t\n,;|") for start, end in itertools.pairwise([*starts, len(text)])]


@functools.lru_cache(maxsize=256)
def _choice_columns(names: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The columns that hold one choice each, in order, and those that hold wrong answers."""
    series: dict[str, dict[str, str]] = {}
    for match in filter(None, map(_ONE_TO_A_COLUMN.fullmatch, names)):
        series.setdefault(match[1] or match[3] or "", {})[match[2] or match[4]] = match[0]
    distractors = tuple(filter(_DISTRACTOR.fullmatch, names))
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
    return _choices(row, columns, [], values) if values else None


def _from_distractors(row: Row, columns: tuple[str, ...]) -> Choices | None:
    answer = filled_key(row, *EXACT_ANSWER)
    wrong = []
    for column in columns:
        cell = nested(row[column]) if column.endswith("s") else [row[column]]
        if not isinstance(cell, list):
            return None
        wrong += [text_field({column: value}, column).strip() for value in cell if not is_blank(value)]
    if answer is None or not 0 < len(wrong) < len(LETTERS):
        return None
    right = text_field(row, answer).strip()
    # The order must not tell the answer, and must be the same on every reading.
    texts = sorted({right, *wrong}, key=lambda text: seeds.derive(text, *sorted(wrong), right))
    return Choices(columns, tuple(texts), notation="text")


def _unreadable(column: str) -> str:
    return (
        f"`{column}` must hold from 2 to {len(LETTERS)} choices, as a list, a mapping from letters or lettered text; "
        f"map others with data.columns.choices=NAME, or set data.ignore_columns=[{column}]"
    )
