"""The cells of a row, and the limits on them. A ValueError says what is wrong, and the reader adds where."""

import ast
import json
import math
import re
from collections import Counter
from decimal import Decimal
from typing import Any

Row = dict[str, Any]
MAX_ROW_CHARACTERS = 1_000_000
MAX_DEPTH = 32
TOO_LONG = f"over the limit of {MAX_ROW_CHARACTERS:,} characters a row"
TOO_DEEP = f"nested deeper than {MAX_DEPTH} levels"
_SURROGATE = re.compile("[\ud800-\udfff]")
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_NUMPY_TEXTS = re.compile(rf"\[{_QUOTED}(?:\s+{_QUOTED})+\]")


class RepeatedKey(dict[str, Any]):
    """A JSON object that has a key twice. `check_json` refuses it, so that only its own row is at fault."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        self.complaint = f"the key `{key[:40]}` is there twice"


def first_key(row: Row, *keys: str) -> str | None:
    """The first of these that the row has, passing over nulls, which Arrow fills rows out with."""
    first_null = None
    for key in keys:
        if key in row:
            if row[key] is not None:
                return key
            first_null = first_null or key
    return first_null


def is_blank(value: Any) -> bool:
    """Whether a cell holds nothing, however deeply."""
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, dict | list):
        return all(map(is_blank, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, float) and math.isnan(value))


def filled_key(row: Row, *keys: str) -> str | None:
    """The first of these whose cell is not blank."""
    for key in keys:
        if key in row and not is_blank(row[key]):
            return key
    return None


def text_field(row: Row, *keys: str) -> str:
    if (key := first_key(row, *keys)) is None:
        has = ", ".join(name[:40] for name in list(row)[:10]) or "none"
        raise ValueError(f"needs a column named {keys[0]}, and has {has}; map one with data.columns.{keys[0]}=NAME")
    value = row[key]
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | Decimal) or (isinstance(value, float) and math.isfinite(value)):
        text = format(Decimal(str(value)), "f")
        return text.rstrip("0").rstrip(".") if "." in text else text
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"`{key}` must be a number, or text that is not empty")
    return value


def nested(value: Any) -> Any:
    """A list or a mapping that a flat table holds as text, in JSON or as pandas writes it. Others stay as they are."""
    if not (isinstance(value, str) and value.lstrip()[:1] in ("[", "{")):
        return value
    if _NUMPY_TEXTS.fullmatch(value.strip()):
        # NumPy prints no commas, and Python would join such texts into one.
        return nested(f"[{', '.join(re.findall(_QUOTED, value))}]")
    for parse in (json.loads, ast.literal_eval):
        try:
            parsed = parse(value.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
        check_json(parsed)
        return parsed
    return value


def check_json(value: Any, depth: int = 1) -> int:
    """Refuse deep nesting, repeated keys, and lone surrogates, which no tokenizer takes. Returns the characters."""
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise ValueError("a string holds half of a surrogate pair")
        return len(value)
    if not isinstance(value, dict | list):
        return 1
    if isinstance(value, RepeatedKey):
        raise ValueError(value.complaint)
    if depth > MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    return sum(
        check_json(item, depth + 1) for item in ([*value, *value.values()] if isinstance(value, dict) else value)
    )
