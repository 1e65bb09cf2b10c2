r"""Qwen3-Coder's XML. It has no escape of its own, so here a value's `</parameter>` is written `<\/parameter>`."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ninefold.envs.types import Call, ToolError
from ninefold.harnesses.formats.base import CallFormat, Tools, enclosed, load_json
from ninefold.harnesses.messages import CALL, END_CALL, Pieces

_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
# Qwen's own template writes scalars as Python does.
_PYTHON = {"True": True, "False": False, "None": None}


class QwenXml(CallFormat):
    instruction = "Write each tool call as a function element that holds one parameter element for each argument."

    def render(self, calls: Sequence[Call]) -> Pieces:
        return tuple(piece for call in calls for piece in (CALL, _function(call), END_CALL))

    def _calls(self, pieces: Pieces, tools: Tools) -> Iterator[Call]:
        return (_call(text, tools) for text in enclosed(pieces))


def _function(call: Call) -> str:
    parameters = "".join(f"<parameter={key}>\n{_write(value)}\n</parameter>\n" for key, value in call.arguments.items())
    return f"\n<function={call.name}>\n{parameters}</function>\n"


def _call(text: str, tools: Tools) -> Call:
    if not (function := _FUNCTION.fullmatch(text)):
        raise ToolError("a call must be one function element")
    name, body = function[1], function[2].strip()
    schemas = tools[name].parameters if name in tools else {}
    arguments, position = {}, 0
    while position < len(body):
        if not (parameter := _PARAMETER.match(body, position)):
            raise ToolError("a function element may hold only parameter elements")
        arguments[parameter[1]] = _read(parameter[2], schemas.get(parameter[1], {}))
        position = parameter.end()
    return Call(name, arguments)


def _write(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return re.sub(r"<(\\*/parameter>)", r"<\\\1", text)


def _read(text: str, schema: Mapping[str, Any]) -> Any:
    """Types are not on the wire, so the declaration decides. What may be a string is one."""
    text = re.sub(r"<\\(\\*/parameter>)", r"<\1", text)
    if "string" in schema.get("type", "string"):
        return text
    return _PYTHON[text] if text in _PYTHON else load_json(text)
