"""Built-in tools that help an agent to organise itself: a to-do list, notes, skills and sub-agents.

A tool's docstring is the description that the model reads.
"""

from collections.abc import Callable
from typing import Annotated

from ninefold.envs.tools import Schema, declaration, tool
from ninefold.envs.types import STRING, Tool, ToolError
from ninefold.harnesses.harness import character_limit
from ninefold.harnesses.tools.tool_context import ToolContext

_TODO_SHARE = 0.05
"""The share of the window that the to-do list may fill."""
_STAGE_MARKS = {"pending": " ", "active": ">", "done": "x"}
_TODO_ITEM = {
    "type": "object",
    "properties": {"title": STRING, "stage": {"type": "string", "enum": list(_STAGE_MARKS)}},
    "required": ["title", "stage"],
}
_TodoItems = Annotated[list[dict[str, str]], Schema(type="array", items=_TODO_ITEM)]
_MemoryAction = Annotated[str, Schema(type="string", enum=["add", "remove"])]


@tool
def todo(context: ToolContext, items: _TodoItems) -> str:
    """Set your to-do list."""
    lines = [f"[{_STAGE_MARKS[item['stage']]}] {item['title']}" for item in items]
    _check_room(lines, character_limit(_TODO_SHARE, context.window))
    context.state.todo = lines
    unfinished = sum(item["stage"] != "done" for item in items)
    return f"{unfinished} left to do."


@tool
def memory(context: ToolContext, action: _MemoryAction, text: str) -> str:
    """Keep a note that outlasts this context, or drop one."""
    notes = context.state.notes
    if action == "add":
        _check_room([*notes, text], character_limit(context.harness.memory or 0, context.window))
        notes.append(text)
        return "Noted."
    matches = [note for note in notes if text in note]
    if len(matches) != 1:
        raise ToolError("the text must be part of exactly one note")
    notes.remove(matches[0])
    return "Dropped."


@tool
def skill(context: ToolContext, title: str) -> str:
    """Load one of the listed skills."""
    for listed in context.harness.skills.library:
        if listed.name == title:
            return listed.body
    raise ToolError("no such skill")


def _check_room(lines: list[str], limit: int) -> None:
    if sum(len(line) + 1 for line in lines) > limit:
        raise ToolError(f"there is room for {limit} characters in all")


TODO = declaration(todo)
MEMORY = declaration(memory)
SKILL = declaration(skill)
DELEGATE = Tool("delegate", "Give a task to a helper, who sees nothing else, and get its report.", {"brief": STRING})
"""`AgentLoop` runs this one itself, since its result comes only after the sub-agent's turns."""

HANDLERS: dict[Tool, Callable[..., str]] = {TODO: todo, MEMORY: memory, SKILL: skill}
