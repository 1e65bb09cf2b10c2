"""An MCP tool's result, as the text that an agent reads."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any


def result_text(result: Mapping[str, Any]) -> str:
    """Write out each block of a `CallToolResult`, and then its structured content, unless the blocks repeat that."""
    blocks = result.get("content", [])
    lines = [_block_text(block) for block in blocks]
    structured = result.get("structuredContent")
    if structured is not None and not (blocks and _repeats(blocks, structured)):
        lines.append(json.dumps(structured, ensure_ascii=False))
    return "\n".join(lines)


def _block_text(block: Mapping[str, Any]) -> str:
    match block:
        case {"type": "text", "text": text}:
            return str(text)
        case {"type": "resource", "resource": {"uri": uri, "text": text}}:
            return f"[resource {uri}]\n{text}"
        case {"type": "resource", "resource": {"uri": uri} as resource}:
            return f"[resource {uri}{_mime_type(resource)} not shown]"
        case {"type": "resource_link", "uri": uri, "name": name}:
            return f"[link to {uri}{_mime_type(block)}: {name}] {block.get('description', '')}".rstrip()
    return f"[{block['type']}{_mime_type(block)} not shown]"


def _mime_type(part: Mapping[str, Any]) -> str:
    return f" ({part['mimeType']})" if "mimeType" in part else ""


def _repeats(blocks: Any, structured: Any) -> bool:
    """Whether the blocks hold each value of the structured content. Servers wrap and spell them variously."""
    for block in blocks:
        with contextlib.suppress(ValueError):
            if json.loads(block.get("text", "")) == structured:
                return True
    given = "\n".join(_values(blocks)).lower()
    for value in _values(structured):
        spellings = (value, json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1])
        if not any(spelling.lower() in given for spelling in spellings):
            return False
    return True


def _values(data: Any) -> Iterator[str]:
    if isinstance(data, dict | list):
        for part in data.values() if isinstance(data, dict) else data:
            yield from _values(part)
    elif data is not None:
        yield str(data)
