"""Ways of finding the text that an edit means."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from ninefold.envs.files import MAX_FILE_CHARACTERS, only_place, replace_once
from ninefold.envs.types import ToolError

_TYPOGRAPHIC = {"\u2010\u2011\u2012\u2013\u2014\u2212": "-", "\u2018\u2019\u201a": "'", "\u201c\u201d\u201e": '"'}
_TO_ASCII = {ord(mark): plain for marks, plain in _TYPOGRAPHIC.items() for mark in marks}


def _folded(line: str) -> str:
    return " ".join(line.translate(_TO_ASCII).split())


LOOSENINGS: tuple[Callable[[str], str], ...] = (str, str.rstrip, str.strip, _folded)
"""Ever looser ways of comparing lines."""


def replace_every(text: str, old: str, new: str) -> str:
    if not old or old not in text:
        raise ToolError("the text to replace does not occur")
    # Checked first, or the result could take far more memory than any file may.
    if text.count(old) * len(new) > MAX_FILE_CHARACTERS:
        raise ToolError(f"a file holds at most {MAX_FILE_CHARACTERS} characters")
    return text.replace(old, new)


def replace_batch(text: str, pairs: Sequence[tuple[str, str]]) -> str:
    """Every pair is matched against the text as it was."""
    spans = sorted((start := only_place(text, old), start + len(old), new) for old, new in pairs)
    if not spans or any(first[1] > second[0] for first, second in itertools.pairwise(spans)):
        raise ToolError("give one or more edits that do not overlap")
    for start, end, new in reversed(spans):
        text = text[:start] + new + text[end:]
    return text


def replace_fuzzy(text: str, old: str, new: str) -> str:
    """The exact text; else whole lines compared loosely; else as many lines with the same first and last."""
    if old in text or not old.strip():
        return replace_once(text, old, new)
    lines, wanted = text.split("\n"), old.strip("\n").split("\n")
    found = next(filter(None, (list(places(lines, wanted, loosen)) for loosen in LOOSENINGS)), None)
    found = found or _between_anchors(lines, wanted)
    if len(found) != 1:
        raise ToolError("the text to replace must match exactly one passage")
    (start,) = found
    # The replacement is taken to be as wrongly indented as the passage was.
    given, actual = _indent(wanted[0]), _indent(lines[start])
    fresh = new.strip("\n").split("\n") if new else []
    lines[start : start + len(wanted)] = [actual + line.removeprefix(given) if line else line for line in fresh]
    return "\n".join(lines)


def places(lines: list[str], wanted: list[str], loosen: Callable[[str], str], first: int = 0) -> Iterator[int]:
    lines, wanted = list(map(loosen, lines)), list(map(loosen, wanted))
    return (at for at in range(first, len(lines) - len(wanted) + 1) if lines[at : at + len(wanted)] == wanted)


def _between_anchors(lines: list[str], wanted: list[str]) -> list[int]:
    ends = {at - len(wanted) + 1 for at in places(lines, wanted[-1:], _folded)}
    return [at for at in places(lines, wanted[:1], _folded) if at in ends] if len(wanted) > 2 else []


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]
