"""Calls as JSON objects: Hermes encloses each one, and Granite writes a list after one marker."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from ninefold.envs.types import Call, ToolError
from ninefold.harnesses.formats.base import WRONG_FORMAT, CallFormat, Tools, enclosed, load_json
from ninefold.harnesses.messages import CALL, CALL_LIST, END_CALL, Pieces


class HermesJson(CallFormat):
    instruction = "Write each tool call as one JSON object with the keys name and arguments."

    def render(self, calls: Sequence[Call]) -> Pieces:
        return tuple(piece for call in calls for piece in (CALL, f"\n{_dump(call)}\n", END_CALL))

    def _calls(self, pieces: Pieces, tools: Tools) -> Iterator[Call]:
        return (_call(load_json(text)) for text in enclosed(pieces))


class Granite(CallFormat):
    instruction = "Write your tool calls as a JSON list of objects, each with the keys name and arguments."

    def render(self, calls: Sequence[Call]) -> Pieces:
        return (CALL_LIST, f"[{', '.join(map(_dump, calls))}]") if calls else ()

    def _calls(self, pieces: Pieces, tools: Tools) -> Iterator[Call]:
        marker, *body = pieces
        # Granite 3.1 is known to open a list with either marker.
        if marker not in (CALL_LIST, CALL) or not all(isinstance(piece, str) for piece in body):
            raise ToolError(WRONG_FORMAT)
        listed = load_json("".join(map(str, body)))
        if not isinstance(listed, list) or not listed:
            raise ToolError("calls go in a list of one or more")
        return map(_call, listed)


def _dump(call: Call) -> str:
    return json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)


def _call(value: Any) -> Call:
    match value:
        case {"name": str(name), "arguments": dict(arguments)}:
            return Call(name, arguments)
        case {"name": str(name), **rest} if not rest:
            return Call(name)
    raise ToolError("a call needs a name and an object of arguments")
