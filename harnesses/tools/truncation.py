"""Truncating a tool result that is too long to show."""

from ninefold.data.pictures.text import illustrated, pictures_in, split_pictures, without_pictures
from ninefold.harnesses.harness import character_limit
from ninefold.harnesses.tools.shell import split_lines
from ninefold.harnesses.tools.tool_context import ToolContext

MAX_SPILL_CHARACTERS = 100_000
_MIN_LIMIT = 8


def truncate(text: str, context: ToolContext) -> str:
    """Return a result as the harness shows it: whole if it is within the limit, and otherwise cut, with a notice.

    Only text counts, and only text is cut. The pictures of a result that is cut come first.
    """
    truncation = context.harness.truncation
    limit = max(_MIN_LIMIT, character_limit(truncation.limit, context.window))
    if len(text) <= limit:
        return text
    words = without_pictures(text, "")
    if len(words) <= limit:
        return text
    context.state.cut_results += 1
    if truncation.keep == "head":
        cut = keep_head(words, limit)
    elif truncation.keep == "head_and_tail":
        cut = _keep_head_and_tail(words, limit)
    else:
        cut = _spill(words, limit, context.state.spills)
    return illustrated([*pictures_in(text), cut])


def keep_head(text: str, limit: int) -> str:
    """Return the first `limit` characters, and a notice of how many more there were. No reference is cut in two."""
    if len(text) <= limit:
        return text
    start = 0
    for part in split_pictures(text):
        end = start + len(str(part))
        if start < limit < end and not isinstance(part, str):
            limit = start
        start = end
    return f"{text[:limit]}\n[{len(text) - limit} characters cut]"


def _keep_head_and_tail(text: str, limit: int) -> str:
    half = limit // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters cut]\n{text[-half:]}"


def _spill(text: str, limit: int, spills: dict[str, str]) -> str:
    """Save a result as a file in `spills`, and return its start and the file's path."""
    # Long lines are wrapped, or reading one back would spill it again.
    width = limit // 2
    wrapped = []
    for line in split_lines(keep_head(text, MAX_SPILL_CHARACTERS)):
        line = line.removesuffix("\n")
        wrapped += [line[start : start + width] for start in range(0, len(line) or 1, width)]
    path = f".results/{len(spills) + 1}.txt"
    spills[path] = "\n".join(wrapped)
    return f"{text[: limit // 4]}\n[All {len(wrapped)} lines are in {path}]"
