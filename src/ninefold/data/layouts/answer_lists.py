"""The answers that a row accepts, from a cell that may be a list or a mapping."""

import json
import re
from fractions import Fraction
from typing import Any

from ninefold.data.reading.columns import ACCEPTED, ALIASES
from ninefold.data.reading.values import Row, is_blank, nested, text_field

_TEST_FIELDS = frozenset(("inputs", "outputs", "input", "output", "test_cases", "tests", "assert_case", "functional"))
_TEST_CODE = re.compile(r"^\s*(?:assert\b.*[(=]|def (?:check|test\w*)\()", re.MULTILINE)
_NUMBER = re.compile(r"[-+]?[\d.,/]+")
_SHORT_ANSWER = 100
_WRITE_A_REWARD = "write a reward function, and name it as envs.NAME.reward"


def refuse_other_graders(row: Row) -> None:
    """Refuse a verl row that is meant for a reward model, for test cases or for a grader of its own."""
    verl = nested(row.get("reward_model"))
    if not isinstance(verl, dict):
        return
    if verl.get("style") == "model":
        raise ValueError(f"`reward_model.style` is `model`, so the row has no one answer; {_WRITE_A_REWARD}")
    truth = nested(verl.get("ground_truth"))
    is_code = str(row.get("ability")).lower() in ("code", "coding")
    if _holds_tests(truth) or (is_code and (isinstance(truth, dict | list) or len(str(truth)) > _SHORT_ANSWER)):
        raise ValueError(_tests_complaint("reward_model.ground_truth"))
    if isinstance(truth, dict) and truth.keys() != {"target"}:
        raise ValueError(_grader_complaint("reward_model.ground_truth"))


def accepted_answers(row: Row, column: str, meaning: str | None) -> list[str]:
    """The answers of which a reply may give any. `meaning` is `data.answer_lists`."""
    cell = row[column]
    value = nested(cell)
    if is_blank(value) and (column in ACCEPTED or not isinstance(cell, str)):
        raise ValueError(f"`{column}` must be a number, or text that is not empty")
    if column == "ground_truth" and _holds_tests(value):
        raise ValueError(_tests_complaint(column))
    if isinstance(value, str) and value.lstrip().startswith("{") and "array([" in value:
        raise ValueError(f"`{column}` holds NumPy's printed arrays; save the file as JSON Lines or Parquet")
    if alternatives := _published_alternatives(value):
        return _texts(column, alternatives)
    if column == "ground_truth" and isinstance(cell, str) and _holds_mapping(value):
        raise ValueError(_grader_complaint(column))
    if isinstance(value, dict) and column == "answers_spans":
        return _from_list(row, column, value.get("spans") or [], meaning)
    if isinstance(cell, dict) or (isinstance(value, dict) and column in ACCEPTED):
        fields = ", ".join(str(key)[:40] for key in list(value)[:10])
        raise ValueError(f"`{column}` has the fields {fields}; choose one with data.columns.answer={column}.NAME")
    if isinstance(cell, list) or _is_written_list(column, value, meaning):
        return _from_list(row, column, value, meaning)
    return [text_field(row, column).strip()]


def other_spellings(row: Row, column: str, answer: str) -> dict[str, list[str]]:
    """More accepted answers, by the columns beside the answer's own that list them."""
    found = {}
    for name in (*ACCEPTED, *ALIASES):
        if name == column or name not in row or is_blank(row[name]):
            continue
        value = nested(row[name])
        listed = _published_alternatives(value) or (value if isinstance(value, list) else [row[name]])
        if any(isinstance(item, dict | list) for item in listed):
            continue
        texts = _texts(name, listed)
        # A bare `answers` could be anything, unless it has the answer among other words for it.
        if name != "answers" or (answer in texts and not _are_different_numbers(texts)):
            found[name] = texts
    return found


def _published_alternatives(value: Any) -> list[Any] | None:
    """The list, in the layouts of TriviaQA, SQuAD and Search-R1, where any item is right."""
    match value:
        case {"value": first, "aliases": list(aliases)} | {"Value": first, "Aliases": list(aliases)}:
            return [first, *aliases]
        case {"text": list(texts)}:
            return texts
        case [{"text": _, "answer_start": _}, *_] if all(isinstance(item, dict) for item in value):
            return [item.get("text") for item in value]
        case {"target": target} if len(value) == 1:
            return target if isinstance(target, list) else [target]
    return None


def _is_written_list(column: str, value: Any, meaning: str | None) -> bool:
    """Whether a text is a list that a flat table holds. `[0, 1]` is more often an interval, and stays text."""
    if not isinstance(value, list) or not value or meaning == "list":
        return False
    return column in ACCEPTED or meaning is not None or all(isinstance(item, str) for item in value)


def _from_list(row: Row, column: str, items: list[Any], meaning: str | None) -> list[str]:
    if meaning is None and str(row.get("is_multiple_answer")).lower() == "true":
        meaning = "all"
    if meaning == "list":
        return [json.dumps(items, ensure_ascii=False, default=str)]
    if not any(isinstance(item, dict | list) for item in items):
        texts = _texts(column, items)
        if meaning == "all":
            return [", ".join(text_field({column: item}, column).strip() for item in items)]
        # Different numbers in `answers` are as likely to be the roots of one equation.
        named_as_any = column in ACCEPTED and not (column == "answers" and _are_different_numbers(texts))
        single = len(items) == 1 and not isinstance(row[column], str)
        if meaning == "any" or named_as_any or single:
            return texts
    raise ValueError(
        f"`{column}` is a list; set data.answer_lists=any if any one item is right, data.answer_lists=all if a reply "
        "must give them all, or data.answer_lists=list if it must write that list"
    )


def _texts(column: str, items: list[Any]) -> list[str]:
    """The different answers among the items, each on one line."""
    filled = [item for item in items if not is_blank(item)] or [None]
    texts = (text_field({column: item}, column).strip() for item in filled)
    return list(dict.fromkeys(texts if len(filled) == 1 else (" ".join(text.split()) for text in texts)))


def _are_different_numbers(texts: list[str]) -> bool:
    if not all(map(_NUMBER.fullmatch, texts)):
        return False
    return len({_value(text) for text in texts}) > 1


def _value(text: str) -> object:
    try:
        return Fraction(text.replace(",", ""))
    except (ValueError, ZeroDivisionError):
        return text


def _holds_tests(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_holds_tests, value))
    if isinstance(value, dict):
        return not _TEST_FIELDS.isdisjoint(value)
    return isinstance(value, str) and bool(_TEST_CODE.search(value))


def _holds_mapping(value: Any) -> bool:
    return any(isinstance(item, dict) and item for item in (value if isinstance(value, list) else [value]))


def _grader_complaint(column: str) -> str:
    return f"`{column}` holds the inputs of a grader, and no one answer; {_WRITE_A_REWARD}"


def _tests_complaint(column: str) -> str:
    return f"`{column}` holds test cases, in a layout that is no coding task's; {_WRITE_A_REWARD}"
