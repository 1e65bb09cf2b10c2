"""Reading the cells of a row, and the limits on them. A ValueError says what is wrong, and the reader adds where."""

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
_YES_OR_NO = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good", "chosen", "desirable", "correct"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "bad", "rejected", "undesirable", "incorrect", "wrong"), False),
}
_SURROGATE = re.compile("[\ud800-\udfff]")
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_NUMPY_STRING_ARRAY = re.compile(rf"\[{_QUOTED}(?:\s+{_QUOTED})+\]")


class RepeatedKeyObject(dict[str, Any]):
    """A JSON object that has a key twice. `check_json` refuses it, so that only its own row is at fault."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        self.message = f"the key `{key[:40]}` is there twice"


def first_key(row: Row, *keys: str) -> str | None:
    """Return the first of these keys that the row has. One with a null comes last, since Arrow pads rows with nulls."""
    first_null = None
    for key in keys:
        if key in row:
            if row[key] is not None:
                return key
            first_null = first_null or key
    return first_null


def is_blank(value: Any) -> bool:
    """Whether a cell holds nothing but white space, nulls and NaN, however deeply nested."""
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, dict | list):
        return all(map(is_blank, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, float) and math.isnan(value))


def filled_key(row: Row, *keys: str) -> str | None:
    """Return the first of these keys whose cell is not blank."""
    for key in keys:
        if key in row and not is_blank(row[key]):
            return key
    return None


def text_field(row: Row, *keys: str) -> str:
    """Return the cell of the first of these keys as text. A number is written out in full, with no trailing zeros."""
    key = first_key(row, *keys)
    if key is None:
        present = ", ".join(name[:40] for name in list(row)[:10]) or "none"
        raise ValueError(f"needs a column named {keys[0]}, and has {present}; map one with data.columns.{keys[0]}=NAME")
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


def yes_or_no(value: Any) -> bool | None:
    """Return what a flag says, or None if it is neither yes nor no. A CSV file has it as text."""
    if isinstance(value, str):
        return _YES_OR_NO.get(value.strip().lower())
    return bool(value) if value in (0, 1) else None


def parse_nested(value: Any) -> Any:
    """Parse a list or a mapping that a cell holds as text, as JSON or as Python prints it. Other values stay."""
    if not (isinstance(value, str) and value.lstrip()[:1] in ("[", "{")):
        return value
    if _NUMPY_STRING_ARRAY.fullmatch(value.strip()):
        # NumPy prints no commas, and Python would join such texts into one.
        return parse_nested(f"[{', '.join(re.findall(_QUOTED, value))}]")
    for parse in (json.loads, ast.literal_eval):
        try:
            parsed = parse(value.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
        check_json(parsed)
        return parsed
    return value


def check_json(value: Any, depth: int = 1) -> int:
    """Refuse deep nesting, repeated keys, and lone surrogates, which no tokenizer takes.

    Returns the value's size in characters.
    """
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise ValueError("a string holds half of a surrogate pair")
        return len(value)
    if not isinstance(value, dict | list):
        return 1
    if isinstance(value, RepeatedKeyObject):
        raise ValueError(value.message)
    if depth > MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return sum(check_json(item, depth + 1) for item in items)
