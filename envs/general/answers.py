"""Finding the one answer in a reply and comparing it with the right one."""

import re
from fractions import Fraction

from ninefold.envs.general import symbolic
from ninefold.envs.types import Verdict

MAX_ANSWER_CHARACTERS = 500
_MARKER = re.compile(r"####|^[ \t]*A:|\banswer(?: is\b:?|\**:)", re.IGNORECASE | re.MULTILINE)
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(rf"-?\$?(?:{_DIGITS})")
_QUANTITY = re.compile(rf"({_NUMBER.pattern}) (?!thousand|[mb]illion|hundred|dozen)[a-z ]+")
_ARTICLE = re.compile(r"^(?:the|an?) (?=\w\w)")
_MATHS = re.compile(r"[\\^/+*()\[\]{}<>!]|\d[a-zA-Z]\b")


def grade(reply: str, expected: str) -> Verdict:
    given = extract(reply)
    if given is None:
        return Verdict(0.0, "no answer found")
    if len(given) > MAX_ANSWER_CHARACTERS:
        return Verdict(0.0, f"the answer is over {MAX_ANSWER_CHARACTERS} characters")
    same = _same(given, expected)
    if same is None:
        return Verdict(0.0, "comparing the answer timed out")
    return Verdict(1.0, "correct") if same else Verdict(0.0, f"answered {given}, expected {expected}")


def extract(reply: str, *, marked_only: bool = False) -> str | None:
    """The last box, else what follows the last marker, else the last sentence."""
    if (boxed := _last_box(reply)) is not None:
        return boxed.strip() or None
    if markers := list(_MARKER.finditer(reply)):
        line = reply[markers[-1].end() :].lstrip(" *\t\r\n").partition("\n")[0]
        return line.strip(" *\r") or None
    if marked_only:
        return None
    return re.split(r"\n|(?<=[.!?]) +", reply.strip())[-1] or None


def _last_box(text: str) -> str | None:
    _, box, rest = text.rpartition("\\boxed{")
    depth = 1
    for index, character in enumerate(rest if box else ""):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return rest[:index]
    return None


def _same(given: str, expected: str) -> bool | None:
    given, expected = given.rstrip("."), expected.rstrip(".")
    if _ARTICLE.sub("", given.casefold()) == _ARTICLE.sub("", expected.casefold()):
        return True
    if (quantity := _QUANTITY.fullmatch(expected)) and _NUMBER.fullmatch(given):
        return _numbers(given) == _numbers(quantity[1])
    if _MATHS.search(given) or _MATHS.search(expected):
        return symbolic.equal(given, expected)
    if _NUMBER.fullmatch(expected):
        # Words around the number are fine. A second number is a hedge.
        return _numbers(given) == _numbers(expected)
    return False


def _numbers(text: str) -> set[Fraction]:
    return {Fraction(number.replace(",", "").replace("$", "")) for number in _NUMBER.findall(text)}
