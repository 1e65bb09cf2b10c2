"""Finding the columns of a row that hold a program's tests."""

import re
from typing import Any

from ninefold.data.reading.cells import Row, parse_nested

_TEST_COLUMNS = (
    "input_output",
    "public_tests",
    "private_tests",
    "generated_tests",
    "public_test_cases",
    "private_test_cases",
)
_POSSIBLE_TEST_COLUMNS = ("tests", "test_cases", "unit_tests", "verification_info", "ground_truth")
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
    """Return the cells that hold tests, by their columns' names."""
    cells = {name: row[name] for name in _TEST_COLUMNS if row.get(name) is not None}
    if "input_output" in row and row.get("solutions") is not None:
        cells.setdefault("input_output", None)
    candidates = {name: row[name] for name in _POSSIBLE_TEST_COLUMNS if row.get(name)}
    reward_model = parse_nested(row.get("reward_model"))
    if isinstance(reward_model, dict) and "ground_truth" in reward_model:
        ground_truth = reward_model["ground_truth"]
        is_plain_answer = not isinstance(ground_truth, dict) and len(str(ground_truth)) < 200
        if row.get("data_source") in _VERL_CODE_SOURCES or (row.get("ability") == "code" and not is_plain_answer):
            cells["reward_model.ground_truth"] = ground_truth
        else:
            candidates["reward_model.ground_truth"] = ground_truth
    return cells | {name: value for name, value in candidates.items() if _looks_like_tests(str(value))}


def _looks_like_tests(text: str) -> bool:
    """Whether a cell's text looks like tests.

    It is not parsed, so that tests which are cut short or in another layout are refused, and never taken as an answer.
    """
    return bool(_SIGN_OF_TESTS.search(text[:2000]) or (_INPUT_KEY.search(text) and _OUTPUT_KEY.search(text)))
