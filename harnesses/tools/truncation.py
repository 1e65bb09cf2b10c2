"""Cutting a long result down."""

from ninefold.harnesses.harness import characters
from ninefold.harnesses.tools.shell import lines_of
from ninefold.harnesses.tools.tool_context import ToolContext

MAX_SPILL_CHARACTERS = 100_000


def truncate(text: str, tool_context: ToolContext) -> str:
    rule = tool_context.harness.truncation
    limit = max(8, characters(rule.limit, tool_context.window))
    if len(text) <= limit:
        return text
    tool_context.state.cut_results += 1
    if rule.keep == "head":
        return head(text, limit)
    if rule.keep == "head_and_tail":
        half = limit // 2
        return f"{text[:half]}\n[{len(text) - 2 * half} characters cut]\n{text[-half:]}"
    # Long lines are folded, or reading one back would spill it again.
    width, path = limit // 2, f".results/{len(tool_context.state.spills) + 1}.txt"
    lines = [line.removesuffix("\n") for line in lines_of(head(text, MAX_SPILL_CHARACTERS))]
    folded = [line[start : start + width] for line in lines for start in range(0, len(line) or 1, width)]
    tool_context.state.spills[path] = "\n".join(folded)
    return f"{text[: limit // 4]}\n[All {len(folded)} lines are in {path}]"


def head(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}\n[{len(text) - limit} characters cut]"
