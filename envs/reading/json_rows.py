"""Rows from JSON Lines, or from JSON: a list of objects, or a table as pandas and `datasets` write one."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any, TextIO

from ninefold.envs.reading.columns import normal
from ninefold.envs.reading.values import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, Row

MAX_DOCUMENT_CHARACTERS = 100_000_000
_SPACE = re.compile(r"[\s\ufeff]*")


def _no_repeats(pairs: list[tuple[str, Any]]) -> Row:
    if len(row := dict(pairs)) < len(pairs):
        key = next(key for key, value in pairs if row.pop(key, row) is row)
        raise ValueError(f"the key `{key[:40]}` is there twice")
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_no_repeats, strict=False)


class JsonRows:
    """Reads a row at a time. Only a file that is one object around its rows is held whole."""

    def __init__(self, file: TextIO, names: Collection[str], split: str | None, whole: bool) -> None:
        """`names` are those of columns. `whole` allows that one object, whose `split` may be chosen."""
        self._file, self._names, self._split, self._whole = file, names, split, whole
        self._text, self._at = "", 0
        self.line = 1

    def __iter__(self) -> Iterator[Any]:
        if self._whole and self._peek() == "{":
            first = self._value(MAX_DOCUMENT_CHARACTERS)
            if not self._peek():
                self.line = 0
                yield from self._inside(first)
                return
            self._file.seek(0)
            self._text, self._at, self.line = "", 0, 1
        if self._split:
            raise ValueError(f"the file has no splits, so leave out :{self._split}")
        listed = self._peek() == "["
        self._at += listed
        while (mark := self._peek()) not in ("", "]"):
            if mark == ",":
                self._at += 1
            else:
                line, row = self.line, self._value(MAX_ROW_CHARACTERS)
                line, self.line = self.line, line
                yield row
                self.line = line
        self._at += len(mark)
        if listed != bool(mark) or self._peek():
            raise ValueError("not JSON: the rows must be objects, one to a line or all in one closed list")

    def _peek(self) -> str:
        """The next character that is not a space."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._fill(MAX_ROW_CHARACTERS):
                return self._text[self._at : self._at + 1]

    def _value(self, limit: int) -> Any:
        if len(self._text) - self._at <= limit:
            self._fill(2 * limit)
        try:
            value, end = _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            cut_short = error.pos >= len(self._text) - 6 or error.msg.startswith("Unterminated")
            if cut_short and self._file.read(1):
                raise ValueError(_too_long(limit)) from None
            line = self.line + self._text.count("\n", self._at, error.pos)
            raise ValueError(f"not JSON: {error.msg.removesuffix(' at')} at line {line}") from None
        except RecursionError:
            raise ValueError(TOO_DEEP) from None
        if end - self._at > limit:
            raise ValueError(_too_long(limit))
        self._move(end)
        return value

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _fill(self, count: int) -> bool:
        if more := self._file.read(count):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _inside(self, document: Row) -> list[Any]:
        own = [key for key in document if normal(key) in self._names and key not in ("data", "test")]
        if isinstance(document.get("columns"), list) and isinstance(cells := document.get("data"), list):
            if not all(isinstance(row, list) and len(row) == len(document["columns"]) for row in cells):
                raise ValueError("each of `data` must have a value for each of `columns`")
            return [dict(zip(map(str, document["columns"]), row, strict=True)) for row in cells]
        if len(own) > 1 and (rows := _from_columns(document)):
            return rows
        lists = {key: value for key, value in document.items() if isinstance(value, list) and _are_objects(value)}
        if self._split in lists:
            return lists[self._split]
        if self._split or (len(lists) > 1 and not own):
            raise ValueError(f"choose its rows by adding :SPLIT to the path; it has {', '.join(lists) or 'no splits'}")
        if own:
            return [document]
        return next(iter(lists.values()), list(document.values()) if _are_objects(document.values()) else [document])


def _from_columns(document: Row) -> list[Row]:
    """Columns as lists, or as mappings from the row's number. Empty for anything else, such as one row of messages."""
    columns = list(document.values())
    if all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        columns = [[column[number] for number in columns[0]] for column in columns]
    if not all(isinstance(column, list) for column in columns) or all(map(_are_objects, columns)):
        return []
    if len(set(map(len, columns))) > 1:
        raise ValueError("its columns differ in length")
    return [dict(zip(document, values, strict=True)) for values in zip(*columns, strict=True)]


def _are_objects(values: Collection[Any]) -> bool:
    return all(isinstance(value, dict) for value in values)


def _too_long(limit: int) -> str:
    return (
        TOO_LONG if limit == MAX_ROW_CHARACTERS else f"one object of over {limit:,} characters; save it as JSON Lines"
    )
