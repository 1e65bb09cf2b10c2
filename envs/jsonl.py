"""Reading JSON Lines, with errors that name the file and the row."""

import json
import math
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from ninefold.errors import InputError

T = TypeVar("T")
MAX_ROW_CHARACTERS = 1_000_000
MAX_DEPTH = 32


def read_rows(path: str | Path, convert: Callable[[dict[str, Any]], T]) -> list[T]:
    """`convert` raises ValueError for a row that it cannot use. Blank lines are skipped."""
    rows: list[T] = []
    for number, line in enumerate(read_text(Path(path)).split("\n"), 1):
        if line.strip():
            try:
                rows.append(convert(_parse(line)))
            except ValueError as error:
                raise InputError(f"{path}, line {number} (row {len(rows)}): {error}") from error
    if not rows:
        raise InputError(f"{path}: the file has no rows")
    return rows


def read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def text_field(row: dict[str, Any], *keys: str) -> str:
    """The first of these keys that the row has."""
    key = next((key for key in keys if key in row), None)
    if key is None:
        raise ValueError(f"needs a key named {' or '.join(keys)}; it has {', '.join(list(row)[:10]) or 'none'}")
    value = row[key]
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return format(Decimal(str(value)), "f")
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"`{key}` must be a number, or text that is not empty")
    return value


def _parse(line: str) -> dict[str, Any]:
    if len(line) > MAX_ROW_CHARACTERS:
        raise ValueError(f"over the limit of {MAX_ROW_CHARACTERS:,} characters a row")
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}, column {error.colno}); each line must hold one object") from error
    except RecursionError:
        raise ValueError(f"nested deeper than {MAX_DEPTH} levels") from None
    if not isinstance(row, dict):
        raise ValueError("each line must hold one JSON object")
    check_json(row)
    return row


def check_json(value: Any, depth: int = 1) -> None:
    """Refuse what parses as JSON but breaks later: deep nesting, and lone surrogates, which no tokenizer takes."""
    if isinstance(value, str):
        if not value.isascii() and any("\ud800" <= character <= "\udfff" for character in value):
            raise ValueError("a string holds half of a surrogate pair")
    elif isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise ValueError(f"nested deeper than {MAX_DEPTH} levels")
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            check_json(item, depth + 1)
