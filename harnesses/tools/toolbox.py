"""The tools that one agent has under a harness: which they are, and how the model is shown them."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ninefold.core.errors import InputError
from ninefold.envs.files import EDIT, READ
from ninefold.envs.schemas import list_of, properties_of
from ninefold.envs.types import Call, Tool, ToolError
from ninefold.harnesses.harness import Harness, ToolStyle
from ninefold.harnesses.modules import module_tools
from ninefold.harnesses.tools import builtin_tools, files
from ninefold.harnesses.tools.naming import SchemaTranslation, rename

HANDLERS = builtin_tools.HANDLERS | files.HANDLERS
"""The function that runs each built-in tool. It takes the tool context, and then the call's arguments."""
HARNESS_TOOLS = (*HANDLERS, builtin_tools.DELEGATE)


class Toolbox:
    """A set of tools under a style's names. It declares them, and translates calls to and from those names."""

    def __init__(self, style: ToolStyle, tools: Sequence[Tool]) -> None:
        """Raises ValueError if the style makes two names alike."""
        self._tools = {tool.name: tool for tool in tools}
        styles = {tool.name: _style_of(tool, style) for tool in tools}
        self.shown_names = rename(style, "", list(self._tools), styles)
        """The name that the model is shown for each tool's real name."""
        self._real_names = {shown: real for real, shown in self.shown_names.items()}
        self._translations = {
            name: SchemaTranslation(styles[name], name, _object_schema(tool) | {"additionalProperties": False})
            for name, tool in self._tools.items()
        }
        self.shown_tools = {self.shown_names[tool.name]: self._shown_tool(tool) for tool in tools}
        """The tools as the model is shown them, by those names."""

    def resolve(self, call: Call) -> tuple[Tool, dict[str, Any]]:
        """Return the real tool and arguments of a call that the model wrote. Raises ToolError if it does not fit."""
        name = self._real_names.get(call.name)
        if name is None:
            raise ToolError("no such tool")
        return self._tools[name], self._translations[name].to_real(dict(call.arguments), call.name)

    def to_shown(self, call: Call) -> Call:
        """Return a call to a real tool as the model would write it."""
        return Call(self.shown_names[call.name], self._translations[call.name].to_shown(call.arguments))

    @functools.cached_property
    def signatures(self) -> str:
        """The tools declared a line each, as in `read(path: string, limit?: integer) - Show a file.`"""
        lines = []
        for tool in self.shown_tools.values():
            lines.append(f"{tool.name}({_format_fields(_object_schema(tool))}) - {tool.description}")
        return "\n".join(lines)

    @functools.cached_property
    def specs(self) -> list[dict[str, Any]]:
        """The tools as OpenAI's API declares functions."""
        return [
            {"name": tool.name, "description": tool.description, "parameters": _object_schema(tool)}
            for tool in self.shown_tools.values()
        ]

    @functools.cached_property
    def schemas(self) -> str:
        """The tools declared as a line of JSON each."""
        return "\n".join(json.dumps(spec, ensure_ascii=False) for spec in self.specs)

    def _shown_tool(self, tool: Tool) -> Tool:
        schema = self._translations[tool.name].shown
        optional = tuple(name for name in schema["properties"] if name not in schema["required"])
        return Tool(self.shown_names[tool.name], tool.description, schema["properties"], optional)


_cached_toolbox = functools.lru_cache(maxsize=4096)(Toolbox)


def build_toolbox(harness: Harness, env_tools: tuple[Tool, ...], depth: int = 0) -> Toolbox:
    """Return the tools of the main agent (`depth` 0) or of a sub-agent, in an environment that has `env_tools`.

    An environment with no tools gets none from the harness. Of two tools with one name, the environment's beats a
    module's, and that beats a built-in one.
    """
    from_modules = list(module_tools(harness))
    if not env_tools:
        return _cached_toolbox(harness.tools, ())
    # The harness's file tools replace these two.
    from_env = [tool for tool in env_tools if tool not in (READ, EDIT)]
    file_tools = _file_tools(harness, env_has_files=READ in env_tools)
    candidates = [*file_tools, *from_env, *_builtin_tools(harness, depth), *from_modules]
    winners = {tool.name: tool for tool in (*from_modules, *from_env)}
    tools = tuple(tool for tool in candidates if winners.get(tool.name, tool) is tool)
    return _cached_toolbox(harness.tools, tools)


def check_names(harness: Harness, toolsets: Sequence[tuple[Tool, ...]]) -> None:
    """Raise InputError if the harness gives two tools or arguments the same name in any of these environments."""
    try:
        for tools in toolsets:
            build_toolbox(harness, tools)
    except ValueError as error:
        raise InputError(f"harness {harness.name}: tools.names: {error}") from error


def _style_of(tool: Tool, style: ToolStyle) -> ToolStyle:
    """Return the style that names a tool. A user's takes no synonyms, nor the names meant for a built-in namesake."""
    if not tool.is_users:
        return style
    has_namesake = any(tool.name == built_in.name for built_in in HARNESS_TOOLS)
    return replace(style, dialect=0, names={} if has_namesake else style.names)


def _file_tools(harness: Harness, *, env_has_files: bool) -> list[Tool]:
    spills = harness.truncation.keep == "spill"
    has_skill_files = harness.skills.library and harness.skills.access == "file"
    if env_has_files or spills or has_skill_files:
        return files.file_tools(harness.tools, writable=env_has_files, paged=spills)
    return []


def _builtin_tools(harness: Harness, depth: int) -> list[Tool]:
    tools = []
    if harness.tools.todo and depth == 0:
        tools.append(builtin_tools.TODO)
    if harness.memory and depth == 0:
        tools.append(builtin_tools.MEMORY)
    if harness.skills.library and harness.skills.access == "tool":
        tools.append(builtin_tools.SKILL)
    if depth < harness.subagents.depth:
        tools.append(builtin_tools.DELEGATE)
    return tools


def _object_schema(tool: Tool) -> dict[str, Any]:
    """Return one JSON schema for all of a tool's arguments."""
    required = [name for name in tool.parameters if name not in tool.optional]
    return {"type": "object", "properties": dict(tool.parameters), "required": required}


def _format_fields(schema: Mapping[str, Any]) -> str:
    required = list_of(schema, "required")
    fields = []
    for key, part in properties_of(schema).items():
        optional_mark = "" if key in required else "?"
        fields.append(f"{key}{optional_mark}: {_format_type(part)}")
    return ", ".join(fields)


def _format_type(schema: Mapping[str, Any]) -> str:
    """Write a schema in short where that loses nothing, and otherwise as JSON."""
    if isinstance(schema.get("type"), list) and "enum" not in schema:
        return "|".join(_format_type({**schema, "type": name}) if name != "null" else name for name in schema["type"])
    match {key: value for key, value in schema.items() if key not in ("type", "required")}:
        case {"enum": list(values), **rest} if not rest:
            return "|".join(map(json.dumps, values))
        case {"items": dict(items), **rest} if not rest:
            return f"[{_format_type(items)}]"
        case {"properties": dict(), **rest} if not rest:
            return "{" + _format_fields(schema) + "}"
        case {"unit": unit, **rest} if not rest:
            return f"number of {unit}"
        case {**rest} if not rest and isinstance(schema.get("type"), str):
            return str(schema["type"])
    return json.dumps(schema)
