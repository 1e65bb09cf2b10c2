"""Finding the columns of a row that hold a program's tests."""

import re
from typing import Any

from ninefold.data.reading.values import Row, nested

_TESTS = ("input_output", "public_tests", "private_tests", "generated_tests", "public_test_cases", "private_test_cases")
_PERHAPS_TESTS = ("tests", "test_cases", "unit_tests", "verification_info", "ground_truth")
"""Columns that hold tests only if their values look like tests."""
_SIGN_OF_TESTS = re.compile(
    r"""["'](inputs|outputs|test_cases|functional|assert_case|pytest|test_code)\\?["']\s*:"""
    r"""|(^|["']|\\n)\s*(assert \w.*(==|\()|def check\()"""
)
_INPUT_KEY = re.compile(r"""["'](input|stdin)\\?["']\s*:""")
_OUTPUT_KEY = re.compile(r"""["'](output|expected_output|stdout|expected)\\?["']\s*:""")
_VERL_CODE_SOURCES = ("apps", "codecontests", "codeforces", "taco")


def has_tests(row: Row) -> bool:
    """Whether the row has a program's tests, usable or not."""
    return bool(cells_with_tests(row))


def cells_with_tests(row: Row) -> dict[str, Any]:
    """The cells that hold tests, by name."""
    columns = {name: row[name] for name in _TESTS if row.get(name) is not None}
    if "input_output" in row and row.get("solutions") is not None:
        columns.setdefault("input_output", None)
    others = {name: row[name] for name in _PERHAPS_TESTS if row.get(name)}
    reward_model = nested(row.get("reward_model"))
    if isinstance(reward_model, dict) and "ground_truth" in reward_model:
        truth = reward_model["ground_truth"]
        is_plain_answer = not isinstance(truth, dict) and len(str(truth)) < 200
        if row.get("data_source") in _VERL_CODE_SOURCES or (row.get("ability") == "code" and not is_plain_answer):
            columns["reward_model.ground_truth"] = truth
        else:
            others["reward_model.ground_truth"] = truth
    return columns | {name: value for name, value in others.items() if _looks_like_tests(str(value))}


def _looks_like_tests(text: str) -> bool:
    """By the text, so that tests which are cut short or in another layout are refused, and never taken as an answer."""
    return bool(_SIGN_OF_TESTS.search(text[:2000]) or (_INPUT_KEY.search(text) and _OUTPUT_KEY.search(text)))
