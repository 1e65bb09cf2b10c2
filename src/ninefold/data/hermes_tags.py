"""Hermes-style conversations, whose text holds `<tools>`, `<tool_call>` and `<tool_response>`, as real tool use."""

import itertools
import json
import re
from typing import Any

from ninefold.data.messages import as_list, result_text
from ninefold.data.reading.values import Row, nested

_MOST_QUOTED_TAGS = 100
_TOOLS = re.compile(r"<tools>\s*(?=[\[{])")
_CODE_OR_TAG = re.compile(r"```.*?```|`[^`\n]+`|(</?tool_call>|<tool_response>)", re.DOTALL)
_EXAMPLE = re.compile(r"<(tool_call|tool_response)>\s*\{.*?</\1>", re.DOTALL)
_FORMAT_SENTENCE = re.compile(r"</?tool(s|_call|_response)>|pydantic|FunctionCall|^#+ Tools$|available tools:$")


def without_tags(messages: list[Row], has_tools: bool) -> tuple[list[Row], list[Any]]:
    """The messages with their tags read as calls and results, and the tools that a system message declares.

    `has_tools` is whether the row declares any elsewhere. Raises ValueError for a block that is malformed.
    """
    declares = any(message["role"] == "system" and _TOOLS.search(message["content"]) for message in messages)
    uses_tools = has_tools or declares or any(message["role"] == "tool" for message in messages)
    read: list[Row] = []
    tools: list[Any] = []
    awaits_results = False
    for message in messages:
        role = message["role"]
        text = message["content"]
        if role == "system" and (_TOOLS.search(text) or (has_tools and _EXAMPLE.search(text))):
            text, declared = _take_tools(text)
            read.append(message | {"content": _without_format(text)})
            tools += declared
        elif role == "assistant":
            text, calls = _take_calls(text, uses_tools)
            read.append(message | {"content": text, "tool_calls": [*message["tool_calls"], *calls]})
            awaits_results = bool(read[-1]["tool_calls"])
        elif (role == "tool" or awaits_results) and text.lstrip().startswith("<tool_response>"):
            read += _results(message)
        else:
            read.append(message)
            awaits_results = awaits_results and role == "tool"
    return read, tools


def _take_tools(text: str) -> tuple[str, list[Any]]:
    """A system message's text without its `<tools>` blocks, and the tools in them."""
    tools: list[Any] = []
    while opening := _TOOLS.search(text):
        declared, rest = _objects_until(text[opening.end() :], "tools")
        tools += declared
        text = f"{text[: opening.start()]}\n{rest}"
    return text, tools


def _without_format(text: str) -> str:
    """Without the sentences on how to write a call. The harness says that, and its format may be another."""
    lines = []
    for line in _EXAMPLE.sub("\n", text).split("\n"):
        sentences = re.split(r"(?<=[.!?]) ", line.rstrip())
        kept = " ".join(sentence for sentence in sentences if not _FORMAT_SENTENCE.search(sentence))
        if kept or not line.strip():
            lines.append(kept)
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()


def _take_calls(text: str, uses_tools: bool) -> tuple[str, list[Any]]:
    """An assistant's text without its calls, and the calls."""
    pieces = []
    calls: list[Any] = []
    while tag := _next_tag(text, uses_tools):
        if tag[0] != "<tool_call>":
            raise ValueError(f"an assistant's message has a stray `{tag[0]}`")
        pieces.append(text[: tag.start()])
        made, text = _objects_until(text[tag.end() :], "tool_call")
        if not made:
            raise ValueError("a `<tool_call>` block is empty")
        calls += made
    if not calls:
        return text, []
    return "\n".join(piece.strip() for piece in [*pieces, text] if piece.strip()), calls


def _next_tag(text: str, uses_tools: bool) -> re.Match[str] | None:
    """The first tag that is markup. One in code is only mentioned, and so is one in a sentence that opens nothing."""
    for found in _CODE_OR_TAG.finditer(text):
        if found[1] is None:
            continue
        after = text[found.end() :]
        starts_line = not text[: found.start()].rpartition("\n")[2].strip()
        opens_json = after.lstrip().startswith(("{", "["))
        ends_block = text.rstrip().endswith("</tool_call>")
        if opens_json or (starts_line and after[:1] != " ") or (uses_tools and (starts_line or ends_block)):
            return found
    return None


def _objects_until(text: str, tag: str) -> tuple[list[Any], str]:
    """The objects that stand before the tag's end, and the text after it. A string in them may hold that end too."""
    for closing in itertools.islice(re.finditer(f"</{tag}>", text), _MOST_QUOTED_TAGS):
        objects = _objects(text[: closing.start()])
        if objects is not None:
            return objects, text[closing.end() :]
    raise ValueError(f"a `<{tag}>` block must hold JSON objects, and end in `</{tag}>`")


def _objects(text: str) -> list[Any] | None:
    """One object, a list of them, or several in a row; in JSON or as Python prints them. None for anything else."""
    if not isinstance(nested(text), str):
        return as_list(text)
    objects = []
    rest = text.strip()
    while rest:
        try:
            value, end = json.JSONDecoder().raw_decode(rest)
        except (ValueError, RecursionError):
            return None
        objects.append(value)
        rest = rest[end:].lstrip(", \t\r\n")
    return objects


def _results(message: Row) -> list[Row]:
    """A tool's message for each `<tool_response>` block, and then any words of the user's that follow them."""
    results = []
    rest = message["content"].strip()
    while rest.startswith("<tool_response>"):
        block = rest.removeprefix("<tool_response>")
        # A result may quote the closing tag, so one that ends the text or precedes another block is preferred.
        closing = re.search(r"</tool_response>(?=\s*(<tool_response>|\Z))", block) or re.search(
            "</tool_response>", block
        )
        if closing is None:
            raise ValueError("a `<tool_response>` block must end in `</tool_response>`")
        results.append(message | {"role": "tool"} | _result(block[: closing.start()].strip()))
        rest = block[closing.end() :].lstrip()
    if rest and message["role"] == "tool":
        raise ValueError("a tool's message has text outside its `<tool_response>` blocks")
    return [*results, message | {"content": rest}] if rest else results


def _result(text: str) -> Row:
    """Hermes wraps a result in an object with the tool's name. Qwen does not."""
    match nested(text):
        case {"name": str(), "content": content} as wrapper if wrapper.keys() <= {"name", "content", "tool_call_id"}:
            return dict(wrapper) | {"content": result_text(content)}
    return {"content": text}
