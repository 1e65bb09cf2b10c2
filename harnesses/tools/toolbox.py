"""The tools that one agent has under a harness, as they are and as they are shown."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from ninefold.core.errors import InputError
from ninefold.envs.files import EDIT, READ
from ninefold.envs.types import Call, Tool, ToolError
from ninefold.harnesses.harness import Harness, ToolStyle
from ninefold.harnesses.modules import module_tools
from ninefold.harnesses.tools import builtin_tools
from ninefold.harnesses.tools.files import file_tools
from ninefold.harnesses.tools.naming import Translation, spell
from ninefold.harnesses.tools.tool_context import HANDLERS

OWN_TOOLS = (*HANDLERS, builtin_tools.DELEGATE)


class Toolbox:
    def __init__(self, style: ToolStyle, tools: Sequence[Tool]) -> None:
        """Raises ValueError if the style spells two names alike."""
        self._tools = {tool.name: tool for tool in tools}
        self.spelt = spell(style, "", list(self._tools))
        self._own = {new: old for old, new in self.spelt.items()}
        self._translations = {tool.name: Translation(style, tool.name, _schema(tool)) for tool in tools}
        self.shown = {self.spelt[tool.name]: self._show(tool) for tool in tools}

    def outward(self, call: Call) -> Call:
        return Call(self.spelt[call.name], self._translations[call.name].outward(call.arguments))

    def inward(self, call: Call) -> tuple[Tool, dict[str, Any]]:
        if (name := self._own.get(call.name)) is None:
            raise ToolError("no such tool")
        return self._tools[name], self._translations[name].inward(dict(call.arguments), call.name)

    @functools.cached_property
    def signatures(self) -> str:
        return "\n".join(f"{name}({_fields(_schema(tool))}) - {tool.description}" for name, tool in self.shown.items())

    @functools.cached_property
    def schemas(self) -> str:
        rows = [{"name": t.name, "description": t.description, "parameters": _schema(t)} for t in self.shown.values()]
        return "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)

    def _show(self, tool: Tool) -> Tool:
        schema = self._translations[tool.name].shown
        optional = tuple(name for name in schema["properties"] if name not in schema["required"])
        return Tool(self.spelt[tool.name], tool.description, schema["properties"], optional)


def toolbox(harness: Harness, tools: tuple[Tool, ...], depth: int = 0) -> Toolbox:
    """An environment with no tools gets none. Where one of its tools has the name of the harness's, it wins."""
    own: list[Tool] = []
    spills, skills = harness.truncation.keep == "spill", harness.skills
    if READ in tools or spills or (skills.library and skills.access == "file"):
        own += file_tools(harness.tools, writable=READ in tools, paged=spills)
    extras = {
        builtin_tools.TODO: harness.tools.todo and not depth,
        builtin_tools.MEMORY: harness.memory and not depth,
        builtin_tools.SKILL: skills.library and skills.access == "tool",
        builtin_tools.DELEGATE: depth < harness.subagents.depth,
    }
    theirs = [tool for tool in tools if tool not in (READ, EDIT)]
    added = list(module_tools(harness))
    every = [*own, *theirs, *(tool for tool, wanted in extras.items() if wanted), *added] if tools else []
    taken = {tool.name: tool for tool in (*added, *theirs)}
    return _cached(harness.tools, tuple(tool for tool in every if taken.get(tool.name, tool) is tool))


def check_names(harness: Harness, toolsets: Sequence[tuple[Tool, ...]]) -> None:
    try:
        for tools in toolsets:
            toolbox(harness, tools)
    except ValueError as error:
        raise InputError(f"harness {harness.name}: tools.names: {error}") from error


_cached = functools.lru_cache(maxsize=4096)(Toolbox)


def _schema(tool: Tool) -> dict[str, Any]:
    required = [name for name in tool.parameters if name not in tool.optional]
    return {"type": "object", "properties": dict(tool.parameters), "required": required}


def _fields(schema: Mapping[str, Any]) -> str:
    required = schema.get("required", ())
    return ", ".join(f"{key}{'?' * (key not in required)}: {_type(part)}" for key, part in schema["properties"].items())


def _type(schema: Mapping[str, Any]) -> str:
    """Short where that loses nothing."""
    match {key: value for key, value in schema.items() if key not in ("type", "required")}:
        case {"enum": list(values), **rest} if not rest:
            return "|".join(map(json.dumps, values))
        case {"items": dict(items), **rest} if not rest:
            return f"[{_type(items)}]"
        case {"properties": dict(), **rest} if not rest:
            return f"{{{_fields(schema)}}}"
        case {"unit": unit, **rest} if not rest:
            return f"number of {unit}"
        case {**rest} if not rest and isinstance(schema.get("type"), str):
            return str(schema["type"])
    return json.dumps(schema)
