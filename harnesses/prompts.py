"""The system prompt. Its fixed wording is in `data/prompts.yaml`."""

from collections.abc import Iterable
from importlib import resources
from typing import Any

import yaml

from ninefold.harnesses.formats import FORMATS
from ninefold.harnesses.harness import NATIVE, Harness, character_limit
from ninefold.harnesses.modules import apply_hook
from ninefold.harnesses.tools.tool_context import ToolContext
from ninefold.harnesses.tools.toolbox import Toolbox
from ninefold.harnesses.tools.truncation import keep_head

PHRASES: dict[str, Any] = yaml.safe_load(
    resources.files("ninefold.harnesses").joinpath("data/prompts.yaml").read_text()
)


def system_prompt(tool_context: ToolContext, toolbox: Toolbox, depth: int, effort: str) -> str:
    """Write the system prompt of the main agent (`depth` 0) or of a sub-agent. It ends with the effort message.

    It is written anew for each context, so that notes and instruction files outlast compaction.
    """
    harness = tool_context.harness
    state = tool_context.state
    is_subagent = depth > 0
    sections = [
        tool_context.task_system,
        harness.prompt,
        PHRASES["subagent"] if is_subagent else "",
        harness.instructions.text,
        _instruction_file(tool_context),
        tool_section(harness, toolbox),
        _skill_section(harness) if toolbox.shown_tools else "",
        _list_section("notes", state.notes),
        "" if is_subagent else _list_section("todo", state.todo),
    ]
    text = apply_hook(harness, state, "prompt", join_paragraphs(sections))
    return join_paragraphs([text, effort])


def tool_section(harness: Harness, toolbox: Toolbox) -> str:
    """Declare the tools and say how to call them, unless the chat template does. Empty if there are none."""
    if not toolbox.shown_tools:
        return ""
    paragraphs = []
    if harness.format != NATIVE:
        declarations = toolbox.schemas if harness.declarations == "json" else toolbox.signatures
        paragraphs += [f"Tools:\n{declarations}", FORMATS[harness.format].instruction]
    if not harness.tools.parallel:
        paragraphs.append(PHRASES["serial"])
    return join_paragraphs(paragraphs)


def join_paragraphs(paragraphs: Iterable[str]) -> str:
    """Join the paragraphs that are not empty, with a blank line between."""
    return "\n\n".join(filter(None, paragraphs))


def _instruction_file(tool_context: ToolContext) -> str:
    instructions = tool_context.harness.instructions
    for name in instructions.files:
        text = tool_context.files.texts.get(name)
        if text:
            limit = character_limit(instructions.limit, tool_context.window)
            return f"{name}:\n{keep_head(text, limit)}"
    return ""


def _skill_section(harness: Harness) -> str:
    skills = harness.skills.library
    if harness.skills.access == "file":
        return _list_section("skill_files", [f"{skill.path}: {skill.description}" for skill in skills])
    return _list_section("skills", [f"{skill.name}: {skill.description}" for skill in skills])


def _list_section(heading: str, lines: list[str]) -> str:
    return "\n".join([PHRASES[heading], *lines]) if lines else ""
