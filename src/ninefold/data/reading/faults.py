"""The rows of a source that cannot be used, gathered into one message."""

import re
from typing import NamedTuple

_CAUSES_NAMED = 8
_ROWS_NAMED = 20
_CAUSE_CHARACTERS = 500
# Causes that differ only in a value that they quote are one cause.
_VALUE = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|\d+""")


class FileFault(ValueError):
    """A fault that one row shows and the whole file has, so leaving that row out would not mend it."""


class BadRow(NamedTuple):
    row: int
    place: str
    """Its line or its folder. Empty where the source has neither."""
    cause: str

    def __str__(self) -> str:
        return f"row {self.row} at {self.place}" if self.place else f"row {self.row}"


def where(source: object, row: int, place: str) -> str:
    """The start of a message about one row."""
    return f"{source}, {place} (row {row})" if place else f"{source}, row {row}"


def describe(bad_rows: list[BadRow], *, first_cause: str | None = None) -> str:
    """Each cause with its rows, on one line. `first_cause` stands for a first one that the caller has given."""
    groups: dict[str, list[BadRow]] = {}
    for bad in bad_rows:
        groups.setdefault(_VALUE.sub("", bad.cause), []).append(bad)
    parts: list[str] = []
    for group in list(groups.values())[:_CAUSES_NAMED]:
        cause = first_cause if first_cause and not parts else group[0].cause[:_CAUSE_CHARACTERS]
        parts.append(f"{_named(group)}: {cause}")
    others = [bad for group in list(groups.values())[_CAUSES_NAMED:] for bad in group]
    if others:
        parts.append(f"{_named(sorted(others))}: other causes")
    return " ".join(f"[{part}]" for part in parts)


def _named(bad_rows: list[BadRow]) -> str:
    named = ", ".join(map(str, bad_rows[:_ROWS_NAMED]))
    more = len(bad_rows) - _ROWS_NAMED
    return f"{named} and {more} more" if more > 0 else named
