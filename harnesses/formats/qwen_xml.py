r"""Qwen3-Coder's XML. It has no escape of its own, so here a value's `</parameter>` is written `<\/parameter>`."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ninefold.envs.types import Call, ToolError
from ninefold.harnesses.formats.base import CallFormat, ToolsByName, call_bodies
from ninefold.harnesses.formats.values import read_untyped, value_schemas
from ninefold.harnesses.messages import CALL, END_CALL, Pieces

_FUNCTION = re.compile(r"\s*<function=(?P<name>[^<>\n]+)>(?P<body>.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=(?P<name>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>\s*", re.DOTALL)


class QwenXml(CallFormat):
    """Each call is `<tool_call><function=NAME><parameter=KEY>VALUE</parameter>...</function></tool_call>`."""

    instruction = "Write each tool call as a function element that holds one parameter element for each argument."

    def render(self, calls: Sequence[Call]) -> Pieces:
        return tuple(piece for call in calls for piece in (CALL, _render_function(call), END_CALL))

    def _parse_calls(self, pieces: Pieces, tools: ToolsByName) -> Iterator[Call]:
        return (_parse_function(body, tools) for body in call_bodies(pieces))


def _render_function(call: Call) -> str:
    parameters = [f"<parameter={key}>\n{_render_value(value)}\n</parameter>\n" for key, value in call.arguments.items()]
    return f"\n<function={call.name}>\n{''.join(parameters)}</function>\n"


def _parse_function(text: str, tools: ToolsByName) -> Call:
    function = _FUNCTION.fullmatch(text)
    if not function:
        raise ToolError("a call must be one function element")
    name = function["name"]
    body = function["body"].strip()
    schemas = value_schemas(tools[name]) if name in tools else {}
    arguments = {}
    position = 0
    while position < len(body):
        parameter = _PARAMETER.match(body, position)
        if not parameter:
            raise ToolError("a function element may hold only parameter elements")
        key = parameter["name"]
        arguments[key] = _parse_value(parameter["value"], schemas.get(key, {}))
        position = parameter.end()
    return Call(name, arguments)


def _render_value(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return re.sub(r"<(\\*/parameter>)", r"<\\\1", text)


def _parse_value(text: str, schema: Mapping[str, Any]) -> Any:
    return read_untyped(re.sub(r"<\\(\\*/parameter>)", r"<\1", text), schema)
