"""Reading an argument from a call format that writes no types."""

from collections.abc import Mapping
from typing import Any

from ninefold.harnesses.formats.base import load_json

# Qwen's own template writes scalars as Python does.
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


def read_untyped(text: str, schema: Mapping[str, Any]) -> Any:
    """Read a value as its schema says, or raise ToolError. One that may be a string is read as one."""
    if "string" in schema.get("type", "string"):
        return text
    if text in _PYTHON_CONSTANTS:
        return _PYTHON_CONSTANTS[text]
    return load_json(text)
