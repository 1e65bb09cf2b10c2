"""Comparing a program's output with the expected one, as a contest's judge does."""

import math
import re
from typing import Any

DEFAULT_TOLERANCE = 1e-6
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_INTEGER = re.compile(r"[-+]?[0-9]+")
_STATED_TOLERANCE = re.compile(
    r"(?:error|precision|accuracy|tolerance|differ)[^.]{0,150}?\b(?:10 ?\^[ {(]*|1e)[-\u2212] ?([0-9]{1,2})\b",
    re.IGNORECASE,
)


def tolerance_of(statement: str, outputs: list[str]) -> float:
    """Return the error allowed in a number: what the problem states, or the default if it prints decimals, or 0."""
    stated = _STATED_TOLERANCE.search(statement)
    if stated:
        return float(f"1e-{stated[1]}")
    for output in outputs:
        if "." in output and any(map(_is_decimal, output.split())):
            return DEFAULT_TOLERANCE
    return 0.0


def same_output(given: str, expected: str, tolerance: float) -> bool:
    """Whether the texts agree line by line, but for trailing white space and the tolerance of decimals."""
    given_lines = _lines(given)
    expected_lines = _lines(expected)
    if len(given_lines) != len(expected_lines):
        return False
    return all(_same_line(one, other, tolerance) for one, other in zip(given_lines, expected_lines, strict=True))


def same_value(given: Any, expected: Any, tolerance: float) -> bool:
    """Whether two JSON values are equal, but for the tolerance of decimals."""
    if isinstance(expected, list) and isinstance(given, list) and len(given) == len(expected):
        return all(same_value(one, other, tolerance) for one, other in zip(given, expected, strict=True))
    if isinstance(expected, dict) and isinstance(given, dict) and given.keys() == expected.keys():
        return all(same_value(given[key], expected[key], tolerance) for key in expected)
    if isinstance(expected, float) and type(given) in (int, float):
        return given == expected or _same_word(repr(given), repr(expected), tolerance)
    return bool(given == expected)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().lstrip("\r\n").split("\n")]


def _same_line(given: str, expected: str, tolerance: float) -> bool:
    if given == expected:
        return True
    # Splitting at each space keeps the spacing exact, as a drawing needs.
    given_words = given.split(" ")
    expected_words = expected.split(" ")
    if not tolerance or len(given_words) != len(expected_words):
        return False
    return all(_same_word(one, other, tolerance) for one, other in zip(given_words, expected_words, strict=True))


def _same_word(given: str, expected: str, tolerance: float) -> bool:
    if given == expected:
        return True
    if _is_decimal(expected) and _NUMBER.fullmatch(given):
        return _within(given, expected, tolerance * max(1.0, abs(float(expected))))
    # `2.000` is right for `2`. A relative error would let a large count be off by one.
    return _is_decimal(given) and _INTEGER.fullmatch(expected) is not None and _within(given, expected, tolerance)


def _is_decimal(word: str) -> bool:
    return _NUMBER.fullmatch(word) is not None and _INTEGER.fullmatch(word) is None


def _within(given: str, expected: str, error: float) -> bool:
    # The margin is for binary rounding: 0.500001 is within 1e-6 of 0.5.
    return math.isfinite(error) and abs(float(given) - float(expected)) <= error * 1.001
