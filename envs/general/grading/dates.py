"""Dates and times of day. They look like arithmetic, and must not be compared as such."""

import re
from typing import NamedTuple

from ninefold.envs.general.grading.question import Question

_MONTHS = "january february march april may june july august september october november december".split()
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)}|{'|'.join(month[:3] for month in _MONTHS)}|sept)\b\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_YEAR = r"(?:,? (?P<year>\d{4}))?"
_IN_FIGURES = r"(?P<month>\d\d?)(?P<mark>[-/.])(?P<day>\d\d?)(?P=mark)(?P<year>\d{4}|\d\d)"
_DATES = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    _IN_FIGURES,
    rf"(?:the )?{_DAY} (?:of )?{_MONTH}{_YEAR}",
    rf"{_MONTH} {_DAY}{_YEAR}",
    rf"{_MONTH},? (?P<year>\d{{4}})",
)
_CLOCK = re.compile(r"(?<![\d:.])(\d+(?: ?: ?\d+)+|\d\d?(?= ?[ap]\.?m\b))(?: ?([ap])\.?m\b)?", re.IGNORECASE)


class Moment(NamedTuple):
    """A date or a time that was found in a text."""

    fields: tuple[int, ...]
    """Year, month and day, with 0 for one that is not given; or hours, minutes and any seconds."""
    half_of_day: str
    """`a` or `p`, or empty where the text does not say."""
    rest: str
    """The text round it."""

    def equals(self, other: "Moment") -> bool:
        """Whether they are the same. "3:30 pm" is 15:30, and may also be given as 3:30."""
        if self.fields == other.fields and not (self.half_of_day and other.half_of_day):
            return True
        return self._in_24_hours() == other._in_24_hours()

    def _in_24_hours(self) -> tuple[int, ...]:
        if not self.half_of_day:
            return self.fields
        hour = self.fields[0] % 12 + (12 if self.half_of_day == "p" else 0)
        return (hour, *self.fields[1:])


def read_moment(text: str, question: Question) -> Moment | None:
    """Return the first date in tidy text, else the first time."""
    return _read_date(text, question) or _read_time(text)


def _read_date(text: str, question: Question) -> Moment | None:
    for pattern in _DATES:
        match = re.search(rf"\b{pattern}\b", text, re.IGNORECASE)
        if not match:
            continue
        month = _month_number(match["month"])
        day = int(match.groupdict().get("day") or 0)
        fields = (int(match["year"] or 0), month, day)
        if pattern == _IN_FIGURES and (month > 12 or question.says(r"\bdd[-/.]mm|\bday first")):
            fields = (fields[0], day, month)
        return Moment(fields, "", text.replace(match[0], "", 1))
    return None


def _read_time(text: str) -> Moment | None:
    match = _CLOCK.search(text)
    if not match:
        return None
    fields = tuple(int(field) for field in match[1].split(":"))
    return Moment(fields if len(fields) > 1 else (*fields, 0), (match[2] or "").lower(), text.replace(match[0], "", 1))


def _month_number(month: str) -> int:
    if month.isdecimal():
        return int(month)
    return next(number for number, name in enumerate(_MONTHS, start=1) if name.startswith(month.casefold()[:3]))
