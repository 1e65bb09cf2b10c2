"""Truncating a tool result that is too long to show."""

from ninefold.harnesses.harness import character_limit
from ninefold.harnesses.tools.shell import split_lines
from ninefold.harnesses.tools.tool_context import ToolContext

MAX_SPILL_CHARACTERS = 100_000
_MIN_LIMIT = 8


def truncate(text: str, context: ToolContext) -> str:
    """Return a result as the harness shows it: whole if it is within the limit, and otherwise cut, with a notice."""
    truncation = context.harness.truncation
    limit = max(_MIN_LIMIT, character_limit(truncation.limit, context.window))
    if len(text) <= limit:
        return text
    context.state.cut_results += 1
    if truncation.keep == "head":
        return keep_head(text, limit)
    if truncation.keep == "head_and_tail":
        return _keep_head_and_tail(text, limit)
    return _spill(text, limit, context.state.spills)


def keep_head(text: str, limit: int) -> str:
    """Return the first `limit` characters, and a notice of how many more there were."""
    if len(text) <= limit:
        return text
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
