"""Parsing Hermes-style conversations, whose text holds `<tools>`, `<tool_call>` and `<tool_response>` tags."""

import itertools
import json
import re
from typing import Any

from ninefold.data.messages import as_list, result_text
from ninefold.data.reading.cells import Row, parse_nested

_MAX_QUOTED_TAGS = 100
_TOOLS_OPENING = re.compile(r"<tools>\s*(?=[\[{])")
_CODE_OR_TAG = re.compile(r"```.*?```|`[^`\n]+`|(</?tool_call>|<tool_response>)", re.DOTALL)
_EXAMPLE_BLOCK = re.compile(r"<(tool_call|tool_response)>\s*\{.*?</\1>", re.DOTALL)
_FORMAT_SENTENCE = re.compile(r"</?tool(s|_call|_response)>|pydantic|FunctionCall|^#+ Tools$|available tools:$")


def parse_hermes_tags(messages: list[Row], has_tools: bool) -> tuple[list[Row], list[Any]]:
    """Return the messages with their tags turned into tool calls and results, and the tools that they declare.

    `has_tools` is whether the row declares any elsewhere. Raises ValueError for a block that is malformed.
    """
    declares_tools = any(
        message["role"] == "system" and _TOOLS_OPENING.search(message["content"]) for message in messages
    )
    uses_tools = has_tools or declares_tools or any(message["role"] == "tool" for message in messages)
    parsed: list[Row] = []
    tools: list[Any] = []
    awaits_results = False
    for message in messages:
        role = message["role"]
        text = message["content"]
        if role == "system" and (_TOOLS_OPENING.search(text) or (has_tools and _EXAMPLE_BLOCK.search(text))):
            text, declared = _extract_tools(text)
            parsed.append(message | {"content": _without_format_instructions(text)})
            tools += declared
        elif role == "assistant":
            text, calls = _extract_calls(text, uses_tools)
            parsed.append(message | {"content": text, "tool_calls": [*message["tool_calls"], *calls]})
            awaits_results = bool(parsed[-1]["tool_calls"])
        elif (role == "tool" or awaits_results) and text.lstrip().startswith("<tool_response>"):
            parsed += _result_messages(message)
        else:
            parsed.append(message)
            awaits_results = awaits_results and role == "tool"
    return parsed, tools


def _extract_tools(text: str) -> tuple[str, list[Any]]:
    """Return a system message's text without its `<tools>` blocks, and the tools in them."""
    tools: list[Any] = []
    while True:
        opening = _TOOLS_OPENING.search(text)
        if opening is None:
            return text, tools
        declared, rest = _parse_block(text[opening.end() :], "tools")
        tools += declared
        text = f"{text[: opening.start()]}\n{rest}"


def _without_format_instructions(text: str) -> str:
    """Remove the sentences on how to write a call. The harness says that, and its format may be another."""
    lines = []
    for line in _EXAMPLE_BLOCK.sub("\n", text).split("\n"):
        sentences = re.split(r"(?<=[.!?]) ", line.rstrip())
        kept = " ".join(sentence for sentence in sentences if not _FORMAT_SENTENCE.search(sentence))
        if kept or not line.strip():
            lines.append(kept)
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()


def _extract_calls(text: str, uses_tools: bool) -> tuple[str, list[Any]]:
    """Return an assistant's text without its `<tool_call>` blocks, and the calls in them."""
    pieces = []
    calls: list[Any] = []
    while True:
        tag = _next_tag(text, uses_tools)
        if tag is None:
            break
        if tag[0] != "<tool_call>":
            raise ValueError(f"an assistant's message has a stray `{tag[0]}`")
        pieces.append(text[: tag.start()])
        block_calls, text = _parse_block(text[tag.end() :], "tool_call")
        if not block_calls:
            raise ValueError("a `<tool_call>` block is empty")
        calls += block_calls
    if not calls:
        return text, []
    return "\n".join(piece.strip() for piece in [*pieces, text] if piece.strip()), calls


def _next_tag(text: str, uses_tools: bool) -> re.Match[str] | None:
    """Return the first tag that is markup. One in code, or in a sentence and opening nothing, is only mentioned."""
    for match in _CODE_OR_TAG.finditer(text):
        if match[1] is None:
            continue
        after = text[match.end() :]
        starts_line = not text[: match.start()].rpartition("\n")[2].strip()
        opens_json = after.lstrip().startswith(("{", "["))
        ends_block = text.rstrip().endswith("</tool_call>")
        if opens_json or (starts_line and after[:1] != " ") or (uses_tools and (starts_line or ends_block)):
            return match
    return None


def _parse_block(text: str, tag: str) -> tuple[list[Any], str]:
    """Return the objects before the closing tag, and the text after it. A string in them may hold that tag too."""
    for closing in itertools.islice(re.finditer(f"</{tag}>", text), _MAX_QUOTED_TAGS):
        objects = _parse_objects(text[: closing.start()])
        if objects is not None:
            return objects, text[closing.end() :]
    raise ValueError(f"a `<{tag}>` block must hold JSON objects, and end in `</{tag}>`")


def _parse_objects(text: str) -> list[Any] | None:
    """Parse one object, a list of them or several in a row, as JSON or as Python prints them. Otherwise None."""
    if not isinstance(parse_nested(text), str):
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


def _result_messages(message: Row) -> list[Row]:
    """Return a tool message for each `<tool_response>` block, and then any words of the user's that follow them."""
    results = []
    rest = message["content"].strip()
    while rest.startswith("<tool_response>"):
        block = rest.removeprefix("<tool_response>")
        # A result may quote the closing tag, so one that ends the text or precedes another block is preferred.
        closing = re.search(r"</tool_response>(?=\s*(<tool_response>|\Z))", block)
        closing = closing or re.search("</tool_response>", block)
        if closing is None:
            raise ValueError("a `<tool_response>` block must end in `</tool_response>`")
        results.append(message | {"role": "tool"} | _parse_result(block[: closing.start()].strip()))
        rest = block[closing.end() :].lstrip()
    if rest and message["role"] == "tool":
        raise ValueError("a tool's message has text outside its `<tool_response>` blocks")
    return [*results, message | {"content": rest}] if rest else results


def _parse_result(text: str) -> Row:
    """Return the fields of a tool message. Hermes wraps a result in an object with the tool's name; Qwen does not."""
    match parse_nested(text):
        case {"name": str(), "content": content} as wrapper if wrapper.keys() <= {"name", "content", "tool_call_id"}:
            return dict(wrapper) | {"content": result_text(content)}
    return {"content": text}
