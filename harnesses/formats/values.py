"""Reading an argument from a call format that writes no types, so that only its schema tells "12" from 12."""

import ast
import contextlib
import json
from collections.abc import Mapping
from typing import Any

from ninefold.envs.schemas import NULL, admits, arguments_of, has_type, listed_values, options, plain_schema
from ninefold.envs.types import Tool, ToolError
from ninefold.harnesses.formats.base import load_json

# Templates that print a value with no `tojson` write it as Python does.
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_MAX_LITERAL_CHARACTERS = 1_000_000


def value_schemas(tool: Tool) -> dict[str, Mapping[str, Any]]:
    """Return the schema by which to read each of a tool's arguments. An optional one may also be null."""
    return {
        name: {"anyOf": [schema, NULL]} if name in tool.optional else schema for name, schema in tool.parameters.items()
    }


def declared_value_schemas(parameters: Any) -> dict[str, Mapping[str, Any]]:
    """Return `value_schemas` for the `parameters` of a tool that a client declared, whatever they hold."""
    # If they are too large to write out, a reference admits any value.
    with contextlib.suppress(ValueError):
        parameters = plain_schema(parameters)
    return value_schemas(Tool("", "", *arguments_of(parameters)))


def read_untyped(text: str, schema: Any) -> Any:
    """Read a value as its schema says, or raise ToolError.

    Where the schema admits both the text and what it spells, such as `12` or `null`, it is what it spells,
    unless the schema lists that very text.
    """
    choices = list(options(schema))
    if any(text in listed_values(option) for option in choices):
        return text
    is_text = admits(schema, text)
    if is_text and (text != text.strip() or all(option.get("type") == "string" for option in choices)):
        return text
    try:
        value = _read_literal(text)
    except ToolError:
        if any(has_type(option, text) for option in choices):
            return text
        raise
    if is_text and (isinstance(value, str) or not admits(schema, value)):
        return text
    return value


def _read_literal(text: str) -> Any:
    """Read JSON, or a constant, a list or a dict as Python writes it."""
    text = text.strip()
    if text in _PYTHON_CONSTANTS:
        return _PYTHON_CONSTANTS[text]
    try:
        return load_json(text)
    except ToolError:
        if text.startswith(("[", "{")) and len(text) <= _MAX_LITERAL_CHARACTERS:
            with contextlib.suppress(ValueError, TypeError, SyntaxError, OverflowError, MemoryError, RecursionError):
                return load_json(json.dumps(ast.literal_eval(text)))
        raise
