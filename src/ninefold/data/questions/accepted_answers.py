"""The answers that a row accepts, from a cell that may be a list or a mapping."""

import json
import re
from fractions import Fraction
from typing import Any

from ninefold.data.reading.cells import Row, is_blank, parse_nested, text_field
from ninefold.data.reading.columns import ACCEPTED, ALIASES

_TEST_FIELDS = frozenset(("inputs", "outputs", "input", "output", "test_cases", "tests", "assert_case", "functional"))
_TEST_CODE = re.compile(r"^\s*(?:assert\b.*[(=]|def (?:check|test\w*)\()", re.MULTILINE)
_NUMBER = re.compile(r"[-+]?[\d.,/]+")
_MAX_ANSWER_CHARACTERS = 100
"""In a coding row, a longer ground truth is taken for tests."""
_WRITE_A_REWARD = "write a reward function, and name it as envs.NAME.reward"


def refuse_other_graders(row: Row) -> None:
    """Refuse a verl row that is meant for a reward model, for test cases or for a grader of its own."""
    reward_model = parse_nested(row.get("reward_model"))
    if not isinstance(reward_model, dict):
        return
    if reward_model.get("style") == "model":
        raise ValueError(f"`reward_model.style` is `model`, so the row has no one answer; {_WRITE_A_REWARD}")
    ground_truth = parse_nested(reward_model.get("ground_truth"))
    is_code = str(row.get("ability")).lower() in ("code", "coding")
    is_short_answer = not isinstance(ground_truth, dict | list) and len(str(ground_truth)) <= _MAX_ANSWER_CHARACTERS
    if _holds_tests(ground_truth) or (is_code and not is_short_answer):
        raise ValueError(_test_cases_message("reward_model.ground_truth"))
    if isinstance(ground_truth, dict) and ground_truth.keys() != {"target"}:
        raise ValueError(_grader_inputs_message("reward_model.ground_truth"))


def accepted_answers(row: Row, column: str, list_meaning: str | None) -> list[str]:
    """Return the answers in a column, of which a reply may give any. `list_meaning` is `data.answer_lists`."""
    cell = row[column]
    value = parse_nested(cell)
    if is_blank(value) and (column in ACCEPTED or not isinstance(cell, str)):
        raise ValueError(f"`{column}` must be a number, or text that is not empty")
    if column == "ground_truth" and _holds_tests(value):
        raise ValueError(_test_cases_message(column))
    if isinstance(value, str) and value.lstrip().startswith("{") and "array([" in value:
        raise ValueError(f"`{column}` holds NumPy's printed arrays; save the file as JSON Lines or Parquet")
    alternatives = _known_layout_answers(value)
    if alternatives:
        return _distinct_texts(column, alternatives)
    if column == "ground_truth" and isinstance(cell, str) and _holds_mapping(value):
        raise ValueError(_grader_inputs_message(column))
    if isinstance(value, dict) and column == "answers_spans":
        return _answers_from_list(row, column, value.get("spans") or [], list_meaning)
    if isinstance(cell, dict) or (isinstance(value, dict) and column in ACCEPTED):
        fields = ", ".join(str(key)[:40] for key in list(value)[:10])
        raise ValueError(f"`{column}` has the fields {fields}; choose one with data.columns.answer={column}.NAME")
    if isinstance(cell, list) or _is_list_in_text(column, value, list_meaning):
        return _answers_from_list(row, column, value, list_meaning)
    return [text_field(row, column).strip()]


def answer_aliases(row: Row, column: str, answer: str) -> dict[str, list[str]]:
    """Return more accepted answers, by the columns beside the answer's own that list them."""
    aliases = {}
    for name in (*ACCEPTED, *ALIASES):
        if name == column or name not in row or is_blank(row[name]):
            continue
        value = parse_nested(row[name])
        items = _known_layout_answers(value) or (value if isinstance(value, list) else [row[name]])
        if any(isinstance(item, dict | list) for item in items):
            continue
        texts = _distinct_texts(name, items)
        # A bare `answers` could be anything, unless it has the answer among other words for it.
        if name != "answers" or (answer in texts and not _are_different_numbers(texts)):
            aliases[name] = texts
    return aliases


def _known_layout_answers(value: Any) -> list[Any] | None:
    """Return the accepted answers of a cell in TriviaQA's, SQuAD's or Search-R1's layout, or else None."""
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


def _is_list_in_text(column: str, value: Any, list_meaning: str | None) -> bool:
    """Whether a text cell stands for a list of answers. `[0, 1]` is more often an interval, and stays text."""
    if not isinstance(value, list) or not value or list_meaning == "list":
        return False
    return column in ACCEPTED or list_meaning is not None or all(isinstance(item, str) for item in value)


def _answers_from_list(row: Row, column: str, items: list[Any], list_meaning: str | None) -> list[str]:
    if list_meaning is None and str(row.get("is_multiple_answer")).lower() == "true":
        list_meaning = "all"
    if list_meaning == "list":
        return [json.dumps(items, ensure_ascii=False, default=str)]
    if not any(isinstance(item, dict | list) for item in items):
        texts = _distinct_texts(column, items)
        if list_meaning == "all":
            return [", ".join(text_field({column: item}, column).strip() for item in items)]
        # Different numbers in `answers` are as likely to be the roots of one equation.
        name_means_any = column in ACCEPTED and not (column == "answers" and _are_different_numbers(texts))
        is_single = len(items) == 1 and not isinstance(row[column], str)
        if list_meaning == "any" or name_means_any or is_single:
            return texts
    raise ValueError(
        f"`{column}` is a list; set data.answer_lists=any if any one item is right, data.answer_lists=all if a reply "
        "must give them all, or data.answer_lists=list if it must write that list"
    )


def _distinct_texts(column: str, items: list[Any]) -> list[str]:
    """Return the different answers among the items. Where there are several, each is put on one line."""
    # With no item left, the None makes `text_field` refuse the row.
    filled = [item for item in items if not is_blank(item)] or [None]
    texts = [text_field({column: item}, column).strip() for item in filled]
    if len(texts) > 1:
        texts = [" ".join(text.split()) for text in texts]
    return list(dict.fromkeys(texts))


def _are_different_numbers(texts: list[str]) -> bool:
    if not all(map(_NUMBER.fullmatch, texts)):
        return False
    return len({_numeric_value(text) for text in texts}) > 1


def _numeric_value(text: str) -> object:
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
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, dict) and item for item in items)


def _grader_inputs_message(column: str) -> str:
    return f"`{column}` holds the inputs of a grader, and no one answer; {_WRITE_A_REWARD}"


def _test_cases_message(column: str) -> str:
    return f"`{column}` holds test cases, in a layout that is no coding task's; {_WRITE_A_REWARD}"
