"""An MCP tool's result, as the text and pictures that an agent reads."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from ninefold.data.pictures.picture import Picture, picture_from_base64
from ninefold.data.pictures.text import illustrated


def result_text(result: Mapping[str, Any], *, pictures: bool = False) -> str:
    """Write out each block of a `CallToolResult`, and then its structured content, unless the blocks repeat that.

    With `pictures`, those that can be read are shown, and not only named.
    """
    blocks = result.get("content", [])
    lines = [(_block_picture(block) if pictures else None) or _block_text(block) for block in blocks]
    structured = result.get("structuredContent")
    if structured is not None and not (blocks and _repeats(blocks, structured)):
        lines.append(json.dumps(structured, ensure_ascii=False))
    return illustrated(lines, "\n")


def _block_picture(block: Mapping[str, Any]) -> Picture | None:
    with contextlib.suppress(ValueError):
        match block:
            case {"type": "image", "data": data}:
                return picture_from_base64(data)
            case {"type": "resource", "resource": {"blob": data, "mimeType": kind}} if kind.startswith("image/"):
                return picture_from_base64(data)
    return None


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
