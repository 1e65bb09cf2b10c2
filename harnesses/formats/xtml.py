"""K3's XTML: elements whose angle brackets are special tokens, so that a string argument is raw text."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ninefold.envs.types import Call, ToolError
from ninefold.harnesses.formats.base import WRONG_FORMAT, CallFormat, Tools, load_json
from ninefold.harnesses.messages import CLOSE, OPEN, SEP, Pieces, ToolResult

_TAG = re.compile(r'(\w+)((?: \w+="[^"]*")*)')
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


@dataclass
class _Element:
    name: str
    attributes: dict[str, str]
    text: str = ""
    children: list["_Element"] = field(default_factory=list)


class Xtml(CallFormat):
    instruction = "Write your tool calls in a tools element: a call element for each, holding typed argument elements."

    def render(self, calls: Sequence[Call]) -> Pieces:
        written = [piece for index, call in enumerate(calls, 1) for piece in _call(call, index)]
        return _element("tools", tuple(written)) if calls else ()

    def results(self, results: Sequence[ToolResult]) -> Pieces:
        messages = (
            _element("message", (result.text,), role="tool", tool=result.tool, index=str(index))
            for index, result in enumerate(results, 1)
        )
        return tuple(piece for message in messages for piece in message)

    def _calls(self, pieces: Pieces, tools: Tools) -> Iterator[Call]:
        for block in _children(_tree(pieces), "tools", at_least=1):
            for call in _children(block, "call", "tool", at_least=1):
                arguments = _children(call, "argument", "key", "type")
                yield Call(call.attributes["tool"], {each.attributes["key"]: _value(each) for each in arguments})


def _call(call: Call, index: int) -> Pieces:
    arguments: Pieces = ()
    for key, value in call.arguments.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        arguments += _element("argument", (text,), key=key, type=_TYPES.get(type(value), "null"))
    return _element("call", arguments, tool=call.name, index=str(index))


def _element(name: str, content: Pieces, **attributes: str) -> Pieces:
    escaped = {key: value.replace("&", "&amp;").replace('"', "&quot;") for key, value in attributes.items()}
    tag = name + "".join(f' {key}="{value}"' for key, value in escaped.items())
    return OPEN, tag, SEP, *content, CLOSE, name, SEP


def _tree(pieces: Pieces) -> _Element:
    stack, rest = [_Element("", {})], iter(pieces)
    for piece in rest:
        if isinstance(piece, str):
            stack[-1].text += piece
            continue
        text, end = next(rest, None), next(rest, None)
        if piece not in (OPEN, CLOSE) or end != SEP or not isinstance(text, str) or not (tag := _TAG.fullmatch(text)):
            raise ToolError(WRONG_FORMAT)
        if piece == OPEN:
            pairs = re.findall(r'(\w+)="([^"]*)"', tag[2])
            element = _Element(tag[1], {key: raw.replace("&quot;", '"').replace("&amp;", "&") for key, raw in pairs})
            stack[-1].children.append(element)
            stack.append(element)
        elif stack.pop().name != text:
            raise ToolError("an element was closed out of turn")
    if len(stack) > 1:
        raise ToolError("the call was not closed")
    return stack[0]


def _children(parent: _Element, name: str, *attributes: str, at_least: int = 0) -> list[_Element]:
    children = parent.children
    if len(children) < at_least or any(each.name != name or attributes - each.attributes.keys() for each in children):
        raise ToolError(f"expected {name} elements{' with ' * bool(attributes)}{' and '.join(attributes)}")
    return children


def _value(argument: _Element) -> Any:
    if argument.children:
        raise ToolError("an argument holds only text")
    return argument.text if argument.attributes["type"] == "string" else load_json(argument.text)
