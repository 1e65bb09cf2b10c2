"""The rows of a source that cannot be used, gathered into one message."""

import re
from typing import NamedTuple

_MAX_CAUSES_LISTED = 8
_MAX_ROWS_LISTED = 20
_MAX_CAUSE_CHARACTERS = 500
# Causes that differ only in a value that they quote are one cause.
_QUOTED_VALUE = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|\d+""")


class FileError(ValueError):
    """An error that one row reveals and the whole file has, so `data.skip_bad_rows` does not skip it."""


class BadRow(NamedTuple):
    """A row that cannot be used, and why."""

    row: int
    place: str
    """Its line or its folder. Empty where the source has neither."""
    cause: str

    def __str__(self) -> str:
        return f"row {self.row} at {self.place}" if self.place else f"row {self.row}"


def row_location(source: object, row: int, place: str) -> str:
    """Return "FILE, line N (row M)", which starts a message about one row."""
    return f"{source}, {place} (row {row})" if place else f"{source}, row {row}"


def describe_bad_rows(bad_rows: list[BadRow], *, first_cause: str | None = None) -> str:
    """List each cause with its rows, on one line. `first_cause` replaces the first, where the caller has stated it."""
    by_cause: dict[str, list[BadRow]] = {}
    for bad_row in bad_rows:
        by_cause.setdefault(_QUOTED_VALUE.sub("", bad_row.cause), []).append(bad_row)
    groups = list(by_cause.values())
    parts: list[str] = []
    for group in groups[:_MAX_CAUSES_LISTED]:
        cause = first_cause if first_cause and not parts else group[0].cause[:_MAX_CAUSE_CHARACTERS]
        parts.append(f"{_list_rows(group)}: {cause}")
    others = [bad_row for group in groups[_MAX_CAUSES_LISTED:] for bad_row in group]
    if others:
        parts.append(f"{_list_rows(sorted(others))}: other causes")
    return " ".join(f"[{part}]" for part in parts)


def _list_rows(bad_rows: list[BadRow]) -> str:
    listed = ", ".join(map(str, bad_rows[:_MAX_ROWS_LISTED]))
    more = len(bad_rows) - _MAX_ROWS_LISTED
    return f"{listed} and {more} more" if more > 0 else listed
