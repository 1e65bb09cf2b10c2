"""The two formats that write a call as a JSON object."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from ninefold.envs.types import Call, ToolError
from ninefold.harnesses.formats.base import WRONG_FORMAT, CallFormat, ToolsByName, call_bodies, load_json
from ninefold.harnesses.messages import CALL, CALL_LIST, END_CALL, Pieces


class HermesJson(CallFormat):
    """Each call is `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

    instruction = "Write each tool call as one JSON object with the keys name and arguments."

    def render(self, calls: Sequence[Call]) -> Pieces:
        return tuple(piece for call in calls for piece in (CALL, f"\n{_to_json(call)}\n", END_CALL))

    def _parse_calls(self, pieces: Pieces, tools: ToolsByName) -> Iterator[Call]:
        return (_to_call(load_json(body)) for body in call_bodies(pieces))


class Granite(CallFormat):
    """All the calls are one list: `<|tool_call|>[{"name": ..., "arguments": {...}}, ...]`."""

    instruction = "Write your tool calls as a JSON list of objects, each with the keys name and arguments."

    def render(self, calls: Sequence[Call]) -> Pieces:
        if not calls:
            return ()
        objects = ", ".join(map(_to_json, calls))
        return CALL_LIST, f"[{objects}]"

    def _parse_calls(self, pieces: Pieces, tools: ToolsByName) -> Iterator[Call]:
        marker, *body = pieces
        # Granite 3.1 is known to open a list with either marker.
        if marker not in (CALL_LIST, CALL) or not all(isinstance(piece, str) for piece in body):
            raise ToolError(WRONG_FORMAT)
        objects = load_json("".join(map(str, body)))
        if not isinstance(objects, list) or not objects:
            raise ToolError("calls go in a list of one or more")
        return map(_to_call, objects)


def _to_json(call: Call) -> str:
    return json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)


def _to_call(value: Any) -> Call:
    match value:
        case {"name": str(name), "arguments": dict(arguments)}:
            return Call(name, arguments)
        case {"name": str(name), **rest} if not rest:
            return Call(name)
    raise ToolError("a call needs a name and an object of arguments")
