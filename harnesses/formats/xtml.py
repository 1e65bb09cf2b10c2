"""K3's XTML: elements whose angle brackets are special tokens, so that a string argument is raw text.

XML's `<call tool="f">...</call>` is written `<|open|>call tool="f"<|sep|>...<|close|>call<|sep|>`.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ninefold.envs.types import Call, ToolError
from ninefold.harnesses.formats.base import WRONG_FORMAT, CallFormat, ToolsByName, load_json
from ninefold.harnesses.messages import CLOSE, OPEN, SEP, Pieces, ToolResult

_TAG = re.compile(r'(?P<name>\w+)(?P<attributes>(?: \w+="[^"]*")*)')
_ATTRIBUTE = re.compile(r'(\w+)="([^"]*)"')
_TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


@dataclass
class _Element:
    name: str
    attributes: dict[str, str]
    text: str = ""
    children: list["_Element"] = field(default_factory=list)


class Xtml(CallFormat):
    """A `tools` element holds a `call` element for each call, and that an `argument` element for each argument."""

    instruction = "Write your tool calls in a tools element: a call element for each, holding typed argument elements."

    def render(self, calls: Sequence[Call]) -> Pieces:
        if not calls:
            return ()
        content: Pieces = ()
        for index, call in enumerate(calls, 1):
            content += _render_call(call, index)
        return _render_element("tools", content)

    def results(self, results: Sequence[ToolResult]) -> Pieces:
        pieces: Pieces = ()
        for index, result in enumerate(results, 1):
            pieces += _render_element("message", (result.text,), role="tool", tool=result.tool, index=str(index))
        return pieces

    def _parse_calls(self, pieces: Pieces, tools: ToolsByName) -> Iterator[Call]:
        for block in _expect_children(_parse_tree(pieces), "tools", at_least=1):
            for call in _expect_children(block, "call", ("tool",), at_least=1):
                elements = _expect_children(call, "argument", ("key", "type"))
                arguments = {element.attributes["key"]: _parse_value(element) for element in elements}
                yield Call(call.attributes["tool"], arguments)


def _render_call(call: Call, index: int) -> Pieces:
    arguments: Pieces = ()
    for key, value in call.arguments.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        arguments += _render_element("argument", (text,), key=key, type=_TYPE_NAMES.get(type(value), "null"))
    return _render_element("call", arguments, tool=call.name, index=str(index))


def _render_element(name: str, content: Pieces, **attributes: str) -> Pieces:
    tag = name + "".join(f' {key}="{_escape(value)}"' for key, value in attributes.items())
    return OPEN, tag, SEP, *content, CLOSE, name, SEP


def _escape(attribute: str) -> str:
    return attribute.replace("&", "&amp;").replace('"', "&quot;")


def _unescape(attribute: str) -> str:
    return attribute.replace("&quot;", '"').replace("&amp;", "&")


def _parse_tree(pieces: Pieces) -> _Element:
    """Parse pieces into the children of a nameless root."""
    root = _Element("", {})
    open_elements = [root]
    remaining = iter(pieces)
    for piece in remaining:
        if isinstance(piece, str):
            open_elements[-1].text += piece
            continue
        # A tag is three pieces: OPEN or CLOSE, its text, and SEP.
        text = next(remaining, None)
        separator = next(remaining, None)
        tag = _TAG.fullmatch(text) if isinstance(text, str) else None
        if piece not in (OPEN, CLOSE) or separator != SEP or not tag:
            raise ToolError(WRONG_FORMAT)
        if piece == OPEN:
            attributes = {key: _unescape(value) for key, value in _ATTRIBUTE.findall(tag["attributes"])}
            element = _Element(tag["name"], attributes)
            open_elements[-1].children.append(element)
            open_elements.append(element)
        elif open_elements.pop().name != text:
            raise ToolError("an element was closed out of turn")
    if len(open_elements) > 1:
        raise ToolError("the call was not closed")
    return root


def _expect_children(
    parent: _Element, name: str, attributes: tuple[str, ...] = (), at_least: int = 0
) -> list[_Element]:
    """Return an element's children, or raise ToolError unless each has this name and these attributes."""
    children = parent.children
    all_fit = all(child.name == name and child.attributes.keys() >= set(attributes) for child in children)
    if len(children) < at_least or not all_fit:
        detail = f" with {' and '.join(attributes)}" if attributes else ""
        raise ToolError(f"expected {name} elements{detail}")
    return children


def _parse_value(argument: _Element) -> Any:
    if argument.children:
        raise ToolError("an argument holds only text")
    return argument.text if argument.attributes["type"] == "string" else load_json(argument.text)
