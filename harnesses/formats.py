"""How a tool call is spelt between its markers."""

import json
import re
from collections.abc import Mapping
from typing import Any, Protocol

from ninefold.envs.jsonl import check_json
from ninefold.envs.types import Call, Tool, ToolError


class CallFormat(Protocol):
    instruction: str

    def render(self, call: Call) -> str: ...

    def parse(self, text: str, tools: Mapping[str, Tool]) -> Call:
        """Raises ToolError for a malformed call."""


class HermesJson:
    instruction = "Write each tool call as one JSON object with the keys name and arguments."

    def render(self, call: Call) -> str:
        return f"\n{json.dumps({'name': call.name, 'arguments': call.arguments}, ensure_ascii=False)}\n"

    def parse(self, text: str, tools: Mapping[str, Tool]) -> Call:
        match _load(text):
            case {"name": str(name), "arguments": dict(arguments)}:
                return Call(name, arguments)
            case {"name": str(name), **rest} if not rest:
                return Call(name)
        raise ToolError("a call needs a name and an object of arguments")


class QwenXml:
    instruction = "Write each tool call as a function element that holds one parameter element for each argument."
    _FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>(.*)</function>\s*", re.DOTALL)
    _PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)

    def render(self, call: Call) -> str:
        parameters = "".join(
            f"<parameter={name}>\n{value if isinstance(value, str) else json.dumps(value)}\n</parameter>\n"
            for name, value in call.arguments.items()
        )
        return f"\n<function={call.name}>\n{parameters}</function>\n"

    def parse(self, text: str, tools: Mapping[str, Tool]) -> Call:
        if not (function := self._FUNCTION.fullmatch(text)):
            raise ToolError("a call must be one function element")
        name, body = function[1], function[2].strip()
        schemas = tools[name].parameters if name in tools else {}
        arguments, position = {}, 0
        while position < len(body):
            if not (parameter := self._PARAMETER.match(body, position)):
                raise ToolError("a function element may hold only parameter elements")
            key, value = parameter.groups()
            # Types are not on the wire, so the declaration decides.
            arguments[key] = value if schemas.get(key, {}).get("type", "string") == "string" else _load(value)
            position = parameter.end()
        return Call(name, arguments)


def _load(text: str) -> Any:
    try:
        value = json.loads(text)
        check_json(value)
    except (ValueError, RecursionError):
        raise ToolError("not valid JSON") from None
    return value


FORMATS: dict[str, CallFormat] = {"hermes": HermesJson(), "qwen_xml": QwenXml()}
