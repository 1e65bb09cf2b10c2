"""Which choice an answer names: by its letter, by its text, or by its place counted from 0 or from 1.

The four notations go by the values of `data.first_choice`: `A`, `text`, `0` and `1`.
"""

import re
from collections.abc import Callable, Iterable

from ninefold.data.keys import key_of
from ninefold.data.layouts.choices import LABELLED, LETTERS, Choices

Readings = dict[str, int]
"""For each notation that an answer fits, the index of the choice that it names."""
_PLACES = ("0", "1")
_LABEL = re.compile(r"(?i)(?:(?:option|choice)[ _])?\(?(\w{1,2})[.):]*")
_WHOLE_NUMBER = re.compile(r"(\d{1,2})(?:\.0+)?")


def readings_of(answer: str, choices: Choices) -> Readings:
    """Every way to read the answer."""
    readings = {}
    same = [index for index, text in enumerate(choices.texts) if text == answer]
    same = same or [index for index, text in enumerate(choices.texts) if key_of(text) == key_of(answer)]
    if len(same) == 1:
        readings["text"] = same[0]
    by_label = _by_label(answer, choices)
    number = _WHOLE_NUMBER.fullmatch(answer)
    if by_label is not None:
        readings["A"] = by_label
    elif number and not any(map(str.isdecimal, choices.labels)):
        indices = {first: int(number[1]) - int(first) for first in _PLACES}
        readings |= {first: index for first, index in indices.items() if 0 <= index < len(choices.texts)}
    return readings


def _by_label(answer: str, choices: Choices) -> int | None:
    """The choice that `B`, `(B)` or `B. cod` names."""
    match = _LABEL.fullmatch(answer) or LABELLED.fullmatch(answer)
    if match is None:
        return None
    label = match[1].upper()
    own_letters = any(map(str.isalpha, choices.labels))
    labels = choices.labels if own_letters or label in choices.labels else tuple(LETTERS[: len(choices.texts)])
    if label not in labels:
        return None
    index = labels.index(label)
    return index if match.re is _LABEL or key_of(match[2]) == key_of(choices.texts[index]) else None


class Notation:
    """Settles the answers of one file."""

    def __init__(self, stated: str | None, every_row: Callable[[], Iterable[Readings]]) -> None:
        """`stated` is `data.first_choice`. `every_row` reads the whole file, so it is called only for a doubt."""
        self._stated = None if stated is None else str(stated)
        self._every_row = every_row
        self._possible: set[str] | None = None

    def index(self, column: str, answer: str, choices: Choices, readings: Readings) -> int:
        """The choice that an answer with these readings names."""
        stated = choices.notation or self._stated
        if stated in readings:
            return readings[stated]
        if stated:
            readings = {name: index for name, index in readings.items() if name not in _PLACES}
        if not readings:
            counted = f", counted from {stated}" if stated in _PLACES else ""
            raise ValueError(
                f"`{column}` is {answer[:40]!r}, and must be the letter, the text or the number{counted} "
                f"of one choice in `{choices.columns[0]}`"
            )
        indices: set[int | None] = set(readings.values())
        if len(indices) > 1 or not readings.keys().isdisjoint(_PLACES):
            indices = {readings.get(name) for name in self._fit_every_row()}
        index = indices.pop() if len(indices) == 1 else None
        if index is None:
            settings = sorted({*readings, *_PLACES} if readings.keys() & _PLACES else readings)
            raise ValueError(
                f"`{column}` is {answer[:40]!r}, and the file does not show which choice that names; say what "
                f"stands for the first one, with {' or '.join(f'data.first_choice={name}' for name in settings)}"
            )
        return index

    def _fit_every_row(self) -> set[str]:
        """The notations that no row rules out. A row that fits none is a bad row, and no evidence."""
        if self._possible is None:
            self._possible = {"A", "text", *_PLACES}
            for readings in filter(None, self._every_row()):
                self._possible &= readings.keys()
        return self._possible
