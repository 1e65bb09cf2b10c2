"""Text replacement for the edit tools: every occurrence, several at once, or by a fuzzy match."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from ninefold.envs.files import MAX_FILE_CHARACTERS, replace_once, unique_index
from ninefold.envs.types import ToolError

_TYPOGRAPHIC = {"\u2010\u2011\u2012\u2013\u2014\u2212": "-", "\u2018\u2019\u201a": "'", "\u201c\u201d\u201e": '"'}
_TO_ASCII = {ord(mark): plain for marks, plain in _TYPOGRAPHIC.items() for mark in marks}


def _simplify(line: str) -> str:
    """Make dashes and quotes ASCII, and collapse whitespace."""
    return " ".join(line.translate(_TO_ASCII).split())


NORMALIZERS: tuple[Callable[[str], str], ...] = (str, str.rstrip, str.strip, _simplify)
"""What to do to two lines before comparing them, from the strictest to the loosest."""


def replace_every(text: str, old: str, new: str) -> str:
    """Replace every occurrence of `old`. There must be one."""
    if not old or old not in text:
        raise ToolError("the text to replace does not occur")
    # Checked first, or the result could take far more memory than any file may.
    if text.count(old) * len(new) > MAX_FILE_CHARACTERS:
        raise ToolError(f"a file holds at most {MAX_FILE_CHARACTERS} characters")
    return text.replace(old, new)


def replace_batch(text: str, pairs: Sequence[tuple[str, str]]) -> str:
    """Make several replacements at once. Each old text is matched against `text` before any is replaced."""
    spans = []
    for old, new in pairs:
        start = unique_index(text, old)
        spans.append((start, start + len(old), new))
    spans.sort()
    overlap = any(end > next_start for (_, end, _), (next_start, _, _) in itertools.pairwise(spans))
    if not spans or overlap:
        raise ToolError("give one or more edits that do not overlap")
    for start, end, new in reversed(spans):
        text = text[:start] + new + text[end:]
    return text


def replace_fuzzy(text: str, old: str, new: str) -> str:
    """Replace `old` if it occurs, and otherwise the one run of whole lines that matches it loosely."""
    if old in text or not old.strip():
        return replace_once(text, old, new)
    lines = text.split("\n")
    old_lines = old.strip("\n").split("\n")
    starts = _fuzzy_matches(lines, old_lines)
    if len(starts) != 1:
        raise ToolError("the text to replace must match exactly one passage")
    (start,) = starts
    # The replacement is taken to be as wrongly indented as the passage was.
    given_indent = _indent(old_lines[0])
    actual_indent = _indent(lines[start])
    new_lines = new.strip("\n").split("\n") if new else []
    reindented = [actual_indent + line.removeprefix(given_indent) if line else line for line in new_lines]
    lines[start : start + len(old_lines)] = reindented
    return "\n".join(lines)


def find_lines(lines: list[str], wanted: list[str], normalize: Callable[[str], str], first: int = 0) -> Iterator[int]:
    """Yield each index, from `first` on, where `lines` has the run `wanted` once both are normalised."""
    lines = list(map(normalize, lines))
    wanted = list(map(normalize, wanted))
    for start in range(first, len(lines) - len(wanted) + 1):
        if lines[start : start + len(wanted)] == wanted:
            yield start


def _fuzzy_matches(lines: list[str], wanted: list[str]) -> list[int]:
    """Return the matches of the strictest comparison that has any."""
    for normalize in NORMALIZERS:
        starts = list(find_lines(lines, wanted, normalize))
        if starts:
            return starts
    if len(wanted) <= 2:
        return []
    # The last resort: as many lines, with the same first and last.
    ends = set(find_lines(lines, wanted[-1:], _simplify))
    return [start for start in find_lines(lines, wanted[:1], _simplify) if start + len(wanted) - 1 in ends]


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]
