"""The built-in file tools, which replace an environment's plain `read` and `edit` with those of the harness's style.

A tool's docstring is the description that the model reads.
"""

import functools
import re
import shlex
from collections.abc import Callable
from typing import Annotated

from ninefold.envs.coding import terminal
from ninefold.envs.files import EDIT, READ, replace_once
from ninefold.envs.tools import Schema, declaration, tool
from ninefold.envs.types import STRING, Call, Tool, ToolError
from ninefold.harnesses.harness import ToolStyle
from ninefold.harnesses.tools.edits import replace_batch, replace_every, replace_fuzzy
from ninefold.harnesses.tools.patches import apply_patch, write_patch
from ninefold.harnesses.tools.shell import COMMANDS, EmulatedShell, number_lines, split_lines
from ninefold.harnesses.tools.tool_context import ToolContext

_REPLACEMENT = {"type": "object", "properties": {"old": STRING, "new": STRING}, "required": ["old", "new"]}
_Replacements = Annotated[list[dict[str, str]], Schema(type="array", items=_REPLACEMENT)]
_Seconds = Annotated[float, Schema(type="number", unit="seconds")]
_NAMES_HARNESS_FILE = re.compile(r"\s['\"]?(\./)?\.(skills|results)\b")


@tool
def read(context: ToolContext, path: str, offset: int = 1, limit: int | None = None) -> str:
    """Show a file."""
    if offset < 1 or (limit is not None and limit < 1):
        raise ToolError("lines count from 1")
    lines = split_lines(context.read(path))[offset - 1 :][:limit]
    if context.harness.tools.numbered:
        lines = number_lines(lines, offset)
    return "".join(lines)


@tool
def write(context: ToolContext, path: str, text: str) -> str:
    """Create a file, or replace all of one."""
    context.change({path: text})
    return "Written."


@tool(description=f"Run one command: {', '.join(COMMANDS)}.")
def shell(context: ToolContext, command: str, timeout: _Seconds = 1.0) -> str:
    return EmulatedShell(context, timeout).run(command)


@tool(name="edit")
def edit_exact(context: ToolContext, path: str, old: str, new: str, every: bool = False) -> str:
    """Replace text that occurs exactly once in a file."""
    replace = replace_every if every else replace_once
    context.change({path: replace(context.files.read(path), old, new)})
    return "Edited."


@tool(name="edit")
def edit_batch(context: ToolContext, path: str, edits: _Replacements) -> str:
    """Make several replacements in a file. Each old text must occur exactly once in the file as it is now."""
    pairs = [(edit["old"], edit["new"]) for edit in edits]
    context.change({path: replace_batch(context.files.read(path), pairs)})
    return "Edited."


@tool(name="edit")
def edit_fuzzy(context: ToolContext, path: str, old: str, new: str) -> str:
    """Replace one passage of a file. Its spacing need not match exactly."""
    context.change({path: replace_fuzzy(context.files.read(path), old, new)})
    return "Edited."


@tool
def patch(context: ToolContext, input: str) -> str:
    """Change files with a patch: *** Begin Patch, *** Update File: NAME, lines marked - and +, *** End Patch."""
    context.change(apply_patch(input, context.files.texts))
    return "Patched."


def _run_in_sandbox(context: ToolContext, command: str, **options: float) -> str:
    """Run an environment's real shell. Skills and saved results are not there, so a command on them is emulated."""
    if _NAMES_HARNESS_FILE.search(command):
        return shell(context, command)
    return context.env.call(Call(terminal.SHELL.name, {"command": command, **options}))


@functools.cache
def _declare(function: Callable[..., str], with_options: bool) -> Tool:
    """Return a file tool's declaration, with or without its optional arguments."""
    full = declaration(function)
    if with_options or not full.optional:
        return full
    required = {name: schema for name, schema in full.parameters.items() if name not in full.optional}
    return Tool(full.name, full.description, required)


# By their names in `ToolStyle.files` and `ToolStyle.edit`.
_FILE_TOOLS: dict[str, Callable[..., str]] = {"read": read, "write": write, "shell": shell}
_EDIT_TOOLS: dict[str, Callable[..., str]] = {
    "exact": edit_exact,
    "batch": edit_batch,
    "fuzzy": edit_fuzzy,
    "patch": patch,
}

HANDLERS: dict[Tool, Callable[..., str]] = {
    _declare(function, with_options): function
    for function in [*_FILE_TOOLS.values(), *_EDIT_TOOLS.values()]
    for with_options in (False, True)
}
HANDLERS[terminal.SHELL] = _run_in_sandbox


def file_tools(style: ToolStyle, *, writable: bool, paged: bool) -> list[Tool]:
    """Return the file tools of a style.

    Unless `writable` there is only one tool to read with, for saved results and skills. If `paged`, `read` takes a
    range of lines whatever the style says.
    """
    if writable:
        functions = [function for name, function in _FILE_TOOLS.items() if name in style.files]
        functions.append(_EDIT_TOOLS[style.edit])
    else:
        functions = [read if "read" in style.files else shell]
    return [_declare(function, style.options or (paged and function is read)) for function in functions]


def restyle_call(call: Call, context: ToolContext) -> Call:
    """Rewrite a solver's plain `read` or `edit` as the call that does the same with the harness's file tools."""
    style = context.harness.tools
    arguments = dict(call.arguments)
    if call.name == READ.name and "read" not in style.files:
        return Call("shell", {"command": shlex.join(["cat", arguments["path"]])})
    if call.name == EDIT.name and style.edit == "batch":
        path = arguments.pop("path")
        return Call("edit", {"path": path, "edits": [arguments]})
    if call.name == EDIT.name and style.edit == "patch":
        before = context.files.read(arguments["path"])
        after = replace_once(before, arguments["old"], arguments["new"])
        return Call("patch", {"input": write_patch(arguments["path"], before, after)})
    return call
