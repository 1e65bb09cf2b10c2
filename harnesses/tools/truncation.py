"""Cutting a long result down."""

from ninefold.harnesses.harness import characters
from ninefold.harnesses.tools.desk import Desk
from ninefold.harnesses.tools.shell import lines_of

MAX_SPILL_CHARACTERS = 100_000


def truncate(text: str, desk: Desk) -> str:
    rule = desk.harness.truncation
    limit = max(8, characters(rule.limit, desk.window))
    if len(text) <= limit:
        return text
    desk.state.cut_results += 1
    if rule.keep == "head":
        return head(text, limit)
    if rule.keep == "head_and_tail":
        half = limit // 2
        return f"{text[:half]}\n[{len(text) - 2 * half} characters cut]\n{text[-half:]}"
    # Long lines are folded, or reading one back would spill it again.
    width, path = limit // 2, f".results/{len(desk.state.spills) + 1}.txt"
    lines = [line.removesuffix("\n") for line in lines_of(head(text, MAX_SPILL_CHARACTERS))]
    folded = [line[start : start + width] for line in lines for start in range(0, len(line) or 1, width)]
    desk.state.spills[path] = "\n".join(folded)
    return f"{text[: limit // 4]}\n[All {len(folded)} lines are in {path}]"


def head(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}\n[{len(text) - limit} characters cut]"
