"""Rows from JSON Lines, or from JSON: a list of objects, or a table as pandas and `datasets` write one."""

import itertools
import json
import os
from collections.abc import Collection, Iterator
from typing import Any, TextIO

from ninefold.data.reading.cells import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, RepeatedKeyObject, Row
from ninefold.data.reading.columns import normalize_name

MAX_DOCUMENT_BYTES = 1_000_000_000
_LINE_PADDING = " \t\n\ufeff,"


def _make_object(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    return row if len(row) == len(pairs) else RepeatedKeyObject(pairs)


_DECODER = json.JSONDecoder(object_pairs_hook=_make_object, strict=False)


class JsonRows:
    """Iterates over the rows of a JSON or JSON Lines file, with a ValueError in place of each line that is not JSON.

    JSON Lines are read a line at a time, and any other file whole. `line` is the latest line, or 0 if it is unknown.
    """

    def __init__(self, file: TextIO, column_names: Collection[str], split: str | None, *, named_as_lines: bool) -> None:
        """`column_names` tell a row from an object that holds rows. `split` chooses one list of such an object."""
        self._file = file
        self._column_names = column_names
        self._split = split
        self._named_as_lines = named_as_lines
        self.line = 0

    def __iter__(self) -> Iterator[Any]:
        document = None if self._is_json_lines() else self._parse_whole_file()
        if isinstance(document, dict):
            yield from self._rows_of_object(document)
        elif self._split:
            raise ValueError(f"the file has no splits, so leave out :{self._split}")
        elif isinstance(document, list):
            yield from document
        else:
            for number, text in self._lines():
                self.line = number
                yield _parse_line(text)

    def _lines(self) -> Iterator[tuple[int, str]]:
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            if line.strip(_LINE_PADDING).strip():
                yield number, line.strip(_LINE_PADDING)

    def _is_json_lines(self) -> bool:
        """Whether the file is JSON Lines. Its content decides, since lists get saved as .jsonl and lines as .json."""
        lines = [text for _, text in itertools.islice(self._lines(), 2)]
        if not lines or (len(lines) == 2 and not isinstance(_parse_line(lines[0]), ValueError)):
            return True
        return self._named_as_lines and lines[0] != "{" and not lines[0].startswith("[")

    def _parse_whole_file(self) -> Any:
        if os.fstat(self._file.fileno()).st_size > MAX_DOCUMENT_BYTES:
            raise ValueError(f"a JSON file is limited to {MAX_DOCUMENT_BYTES:,} bytes; save it as JSON Lines")
        self._file.seek(0)
        try:
            return _DECODER.decode(self._file.read().lstrip("\ufeff"))
        except json.JSONDecodeError as error:
            self.line = error.lineno
            raise ValueError(
                f"{_not_json(error)}; the rows must be objects, one to a line or all in one closed list"
            ) from None
        except RecursionError:
            raise ValueError(TOO_DEEP) from None

    def _rows_of_object(self, document: Row) -> list[Any]:
        """Return the rows of a file that is one object: a table, lists by split, rows by id, or a single row."""
        if isinstance(document, RepeatedKeyObject):
            raise ValueError(document.message)
        if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
            return _from_header_and_cells(document["columns"], document["data"])

        # `data` and `test` are as likely to be lists of rows as columns.
        columns = [key for key in document if normalize_name(key) in self._column_names and key not in ("data", "test")]
        rows = _from_columns(document) if len(columns) > 1 else []
        if rows:
            return rows

        splits = {key: value for key, value in document.items() if isinstance(value, list) and _are_objects(value)}
        if self._split in splits:
            return splits[self._split]
        if self._split or (len(splits) > 1 and not columns):
            raise ValueError(f"choose its rows by adding :SPLIT to the path; it has {', '.join(splits) or 'no splits'}")
        if columns:
            return [document]
        if splits:
            (only_split,) = splits.values()
            return only_split
        return list(document.values()) if _are_objects(document.values()) else [document]


def _parse_line(text: str) -> Any:
    """Return the line's value, or a ValueError that says why it has none."""
    if len(text) > MAX_ROW_CHARACTERS:
        return ValueError(TOO_LONG)
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        return ValueError(_not_json(error))
    except RecursionError:
        return ValueError(TOO_DEEP)
    except ValueError as error:  # Python limits the digits of a whole number.
        return error


def _not_json(error: json.JSONDecodeError) -> str:
    return f"not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"


def _from_header_and_cells(header: list[Any], cells: list[Any]) -> list[Row]:
    """Return the rows of a table that pandas wrote with `orient="split"`."""
    if not all(isinstance(row, list) and len(row) == len(header) for row in cells):
        raise ValueError("each of `data` must have a value for each of `columns`")
    return [dict(zip(map(str, header), row, strict=True)) for row in cells]


def _from_columns(document: Row) -> list[Row]:
    """Return the rows of a table whose columns are lists, or mappings from the row's number.

    Empty for any other object, such as one row of messages.
    """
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
