"""File tools in each style, and the call that takes a solver's plain read or edit in that style."""

import re
import shlex
from dataclasses import replace
from typing import Any

from ninefold.envs.coding import terminal
from ninefold.envs.files import EDIT, READ, replace_once
from ninefold.envs.types import STRING, Call, Tool, ToolError
from ninefold.harnesses.harness import ToolStyle
from ninefold.harnesses.tools import edits, patches, shell
from ninefold.harnesses.tools.tool_context import ToolContext, handles

_INTEGER, _BOOLEAN = {"type": "integer"}, {"type": "boolean"}
_PAIR = {"type": "object", "properties": {"old": STRING, "new": STRING}, "required": ["old", "new"]}

WRITE = Tool("write", "Create a file, or replace all of one.", {"path": STRING, "text": STRING})
SHELL = Tool("shell", f"Run one command: {', '.join(shell.COMMANDS)}.", {"command": STRING})
EDITS = {
    "exact": EDIT,
    "batch": Tool(
        "edit",
        "Make several replacements in a file. Each old text must occur exactly once in the file as it is now.",
        {"path": STRING, "edits": {"type": "array", "items": _PAIR}},
    ),
    "fuzzy": replace(EDIT, description="Replace one passage of a file. Its spacing need not match exactly."),
    "patch": Tool(
        "patch",
        "Change files with a patch: *** Begin Patch, *** Update File: NAME, lines marked - and +, *** End Patch.",
        {"input": STRING},
    ),
}


def _with(tool: Tool, **optional: dict[str, Any]) -> Tool:
    return replace(tool, parameters={**tool.parameters, **optional}, optional=tuple(optional))


WITH_OPTIONS = {
    READ: _with(READ, offset=_INTEGER, limit=_INTEGER),
    SHELL: _with(SHELL, timeout={"type": "number", "unit": "seconds"}),
    EDIT: _with(EDIT, every=_BOOLEAN),
}


def file_tools(style: ToolStyle, *, writable: bool, paged: bool) -> list[Tool]:
    """Without files of the environment's there is still a reader, for saved results and skills."""
    tools = [tool for tool in (READ, WRITE, SHELL) if tool.name in style.files]
    tools = [*tools, EDITS[style.edit]] if writable else [READ if READ in tools else SHELL]
    return [WITH_OPTIONS.get(tool, tool) if style.options or (paged and tool is READ) else tool for tool in tools]


def restyle(call: Call, tool_context: ToolContext) -> Call:
    style, arguments = tool_context.harness.tools, dict(call.arguments)
    if call.name == READ.name and READ.name not in style.files:
        return Call(SHELL.name, {"command": shlex.join(["cat", arguments["path"]])})
    if call.name == EDIT.name and style.edit == "batch":
        return Call(EDIT.name, {"path": arguments.pop("path"), "edits": [arguments]})
    if call.name == EDIT.name and style.edit == "patch":
        before = tool_context.files.read(arguments["path"])
        after = replace_once(before, arguments["old"], arguments["new"])
        return Call("patch", {"input": patches.write(arguments["path"], before, after)})
    return call


@handles(READ, WITH_OPTIONS[READ])
def _read(tool_context: ToolContext, path: str, offset: int = 1, limit: int | None = None) -> str:
    if offset < 1 or (limit is not None and limit < 1):
        raise ToolError("lines count from 1")
    lines = shell.lines_of(tool_context.read(path))[offset - 1 :][:limit]
    return "".join(shell.numbered(lines, offset) if tool_context.harness.tools.numbered else lines)


@handles(WRITE)
def _write(tool_context: ToolContext, path: str, text: str) -> str:
    tool_context.change({path: text})
    return "Written."


@handles(SHELL, WITH_OPTIONS[SHELL])
def _shell(tool_context: ToolContext, command: str, timeout: float = 1.0) -> str:
    return shell.Shell(tool_context, timeout).run(command)


@handles(terminal.SHELL)
def _real_shell(tool_context: ToolContext, command: str, **options: float) -> str:
    """Skills and saved results are not in the sandbox, so a command that names them is emulated."""
    if re.search(r"\s['\"]?(\./)?\.(skills|results)\b", command):
        return _shell(tool_context, command)
    return tool_context.env.call(Call(terminal.SHELL.name, {"command": command, **options}))


@handles(EDIT, WITH_OPTIONS[EDIT])
def _edit(tool_context: ToolContext, path: str, old: str, new: str, every: bool = False) -> str:
    return _save(
        tool_context, path, (edits.replace_every if every else replace_once)(tool_context.files.read(path), old, new)
    )


@handles(EDITS["batch"])
def _edit_batch(tool_context: ToolContext, path: str, **batch: list[dict[str, str]]) -> str:
    return _save(
        tool_context,
        path,
        edits.replace_batch(tool_context.files.read(path), [(e["old"], e["new"]) for e in batch["edits"]]),
    )


@handles(EDITS["fuzzy"])
def _edit_fuzzy(tool_context: ToolContext, path: str, old: str, new: str) -> str:
    return _save(tool_context, path, edits.replace_fuzzy(tool_context.files.read(path), old, new))


@handles(EDITS["patch"])
def _patch(tool_context: ToolContext, input: str) -> str:
    tool_context.change(patches.apply(input, tool_context.files.texts))
    return "Patched."


def _save(tool_context: ToolContext, path: str, text: str) -> str:
    tool_context.change({path: text})
    return "Edited."
