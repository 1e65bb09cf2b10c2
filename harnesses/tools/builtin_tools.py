"""Tools that help an agent to organise itself: a to-do list, notes, skills and sub-agents."""

from ninefold.envs.types import STRING, Tool, ToolError
from ninefold.harnesses.harness import characters
from ninefold.harnesses.tools.tool_context import ToolContext, handles

_TODO_SHARE = 0.05
_ITEM = {
    "type": "object",
    "properties": {"title": STRING, "stage": {"type": "string", "enum": ["pending", "active", "done"]}},
    "required": ["title", "stage"],
}

TODO = Tool("todo", "Set your to-do list.", {"items": {"type": "array", "items": _ITEM}})
MEMORY = Tool(
    "memory",
    "Keep a note that outlasts this context, or drop one.",
    {"action": {"type": "string", "enum": ["add", "remove"]}, "text": STRING},
)
SKILL = Tool("skill", "Load one of the listed skills.", {"title": STRING})
DELEGATE = Tool("delegate", "Give a task to a helper, who sees nothing else, and get its report.", {"brief": STRING})
"""`Dialogue` runs this one itself, since the result comes only after the helper's turns."""


@handles(TODO)
def _todo(tool_context: ToolContext, items: list[dict[str, str]]) -> str:
    marks = {"pending": " ", "active": ">", "done": "x"}
    tool_context.state.todo = _within(
        [f"[{marks[item['stage']]}] {item['title']}" for item in items], _TODO_SHARE, tool_context
    )
    return f"{sum(item['stage'] != 'done' for item in items)} left to do."


@handles(MEMORY)
def _memory(tool_context: ToolContext, action: str, text: str) -> str:
    notes = tool_context.state.notes
    if action == "add":
        tool_context.state.notes = _within([*notes, text], tool_context.harness.memory or 0, tool_context)
        return "Noted."
    if len(matches := [note for note in notes if text in note]) != 1:
        raise ToolError("the text must be part of exactly one note")
    notes.remove(matches[0])
    return "Dropped."


@handles(SKILL)
def _skill(tool_context: ToolContext, title: str) -> str:
    for skill in tool_context.harness.skills.library:
        if skill.name == title:
            return skill.body
    raise ToolError("no such skill")


def _within(lines: list[str], share: float, tool_context: ToolContext) -> list[str]:
    if sum(len(line) + 1 for line in lines) > (most := characters(share, tool_context.window)):
        raise ToolError(f"there is room for {most} characters in all")
    return lines
