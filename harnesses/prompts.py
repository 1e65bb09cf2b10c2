"""What an agent reads first. The words are in `data/prompts.yaml`."""

from importlib import resources
from typing import Any

import yaml

from ninefold.harnesses.formats import FORMATS
from ninefold.harnesses.harness import Harness, characters
from ninefold.harnesses.modules import rewritten
from ninefold.harnesses.tools.tool_context import ToolContext
from ninefold.harnesses.tools.toolbox import Toolbox
from ninefold.harnesses.tools.truncation import head

WORDS: dict[str, Any] = yaml.safe_load(resources.files("ninefold.harnesses").joinpath("data/prompts.yaml").read_text())


def system_prompt(tool_context: ToolContext, box: Toolbox, depth: int, effort: str) -> str:
    """Written anew for each context, so that notes and instruction files outlast compaction."""
    harness, state = tool_context.harness, tool_context.state
    by_file = harness.skills.access == "file"
    skills = [f"{skill.path if by_file else skill.name}: {skill.description}" for skill in harness.skills.library]
    parts = [tool_context.task_system, harness.prompt, WORDS["subagent"] if depth else ""]
    parts += [harness.instructions.text, _instruction_file(tool_context)]
    parts += [*tool_section(harness, box), _listed("skill_files" if by_file else "skills", skills if box.shown else [])]
    parts += [_listed("notes", state.notes), _listed("todo", [] if depth else state.todo)]
    text = rewritten(harness, state, "prompt", "\n\n".join(filter(None, parts)))
    return "\n\n".join(filter(None, [text, effort]))


def tool_section(harness: Harness, box: Toolbox) -> list[str]:
    if not box.shown:
        return []
    declared = box.schemas if harness.declarations == "json" else box.signatures
    return [f"Tools:\n{declared}", FORMATS[harness.format].instruction, WORDS["serial"] * (not harness.tools.parallel)]


def _instruction_file(tool_context: ToolContext) -> str:
    instructions = tool_context.harness.instructions
    for name in instructions.files:
        if text := tool_context.files.texts.get(name):
            return f"{name}:\n{head(text, characters(instructions.limit, tool_context.window))}"
    return ""


def _listed(heading: str, lines: list[str]) -> str:
    return "\n".join([WORDS[heading], *lines]) if lines else ""
