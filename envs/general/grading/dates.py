"""Dates and times of day. They look like arithmetic, and must not be compared as such."""

import re
from typing import NamedTuple

from ninefold.envs.general.grading.question import Question

_MONTHS = "january february march april may june july august september october november december".split()
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)}|{'|'.join(month[:3] for month in _MONTHS)}|sept)\b\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_YEAR = r"(?:,? (?P<year>\d{4}))?"
_NUMERIC_DATE = r"(?P<month>\d\d?)(?P<mark>[-/.])(?P<day>\d\d?)(?P=mark)(?P<year>\d{4}|\d\d)"
_DATES = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    _NUMERIC_DATE,
    rf"(?:the )?{_DAY} (?:of )?{_MONTH}{_YEAR}",
    rf"{_MONTH} {_DAY}{_YEAR}",
    rf"{_MONTH},? (?P<year>\d{{4}})",
)
_CLOCK = re.compile(r"(?<![\d:.])(\d+(?: ?: ?\d+)+|\d\d?(?= ?[ap]\.?m\b))(?: ?([ap])\.?m\b)?", re.IGNORECASE)


class DateOrTime(NamedTuple):
    """A date or a time that was found in a text."""

    fields: tuple[int, ...]
    """Year, month and day, with 0 for one that is not given; or hours, minutes and any seconds."""
    half_of_day: str
    """`a` or `p`, or empty where the text does not say."""
    rest: str
    """The text that is left without it."""

    def equals(self, other: "DateOrTime") -> bool:
        """Whether they are the same. "3:30 pm" is 15:30, and may also be given as 3:30."""
        if self.fields == other.fields and not (self.half_of_day and other.half_of_day):
            return True
        return self._in_24_hours() == other._in_24_hours()

    def _in_24_hours(self) -> tuple[int, ...]:
        if not self.half_of_day:
            return self.fields
        hour = self.fields[0] % 12 + (12 if self.half_of_day == "p" else 0)
        return (hour, *self.fields[1:])


def parse_date_or_time(text: str, question: Question) -> DateOrTime | None:
    """Return the first date in normalised text, or else the first time."""
    return _parse_date(text, question) or _parse_time(text)


def _parse_date(text: str, question: Question) -> DateOrTime | None:
    for pattern in _DATES:
        match = re.search(rf"\b{pattern}\b", text, re.IGNORECASE)
        if not match:
            continue
        month = _month_number(match["month"])
        day = int(match.groupdict().get("day") or 0)
        year = int(match["year"] or 0)
        is_day_first = pattern == _NUMERIC_DATE and (month > 12 or question.has_pattern(r"\bdd[-/.]mm|\bday first"))
        fields = (year, day, month) if is_day_first else (year, month, day)
        return DateOrTime(fields, "", text.replace(match[0], "", 1))
    return None


def _parse_time(text: str) -> DateOrTime | None:
    match = _CLOCK.search(text)
    if not match:
        return None
    fields = tuple(int(field) for field in match[1].split(":"))
    if len(fields) == 1:
        fields = (*fields, 0)
    half_of_day = (match[2] or "").lower()
    return DateOrTime(fields, half_of_day, text.replace(match[0], "", 1))


def _month_number(month: str) -> int:
    if month.isdecimal():
        return int(month)
    return next(number for number, name in enumerate(_MONTHS, start=1) if name.startswith(month.casefold()[:3]))
