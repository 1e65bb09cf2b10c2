"""Which choice an answer names: by its letter, by its text, or by its position counted from 0 or from 1.

The four notations go by the values of `data.first_choice`: `A`, `text`, `0` and `1`.
"""

import re
from collections.abc import Callable, Iterable

from ninefold.data.keys import text_key
from ninefold.data.questions.choices import LABELLED, LETTERS, Choices

Interpretations = dict[str, int]
"""For each notation that an answer fits, the index of the choice that it names."""
_POSITIONAL = ("0", "1")
_LABEL = re.compile(r"(?i)(?:(?:option|choice)[ _])?\(?(\w{1,2})[.):]*")
_WHOLE_NUMBER = re.compile(r"(\d{1,2})(?:\.0+)?")


def interpretations_of(answer: str, choices: Choices) -> Interpretations:
    """Return every way in which an answer could name one of the choices."""
    interpretations = {}
    same_text = [index for index, text in enumerate(choices.texts) if text == answer]
    same_text = same_text or [index for index, text in enumerate(choices.texts) if text_key(text) == text_key(answer)]
    if len(same_text) == 1:
        interpretations["text"] = same_text[0]
    by_label = _index_by_label(answer, choices)
    number = _WHOLE_NUMBER.fullmatch(answer)
    if by_label is not None:
        interpretations["A"] = by_label
    elif number and not any(map(str.isdecimal, choices.labels)):
        indices = {first: int(number[1]) - int(first) for first in _POSITIONAL}
        interpretations |= {first: index for first, index in indices.items() if 0 <= index < len(choices.texts)}
    return interpretations


def _index_by_label(answer: str, choices: Choices) -> int | None:
    """Return the index of the choice that `B`, `(B)` or `B. cod` names."""
    match = _LABEL.fullmatch(answer) or LABELLED.fullmatch(answer)
    if match is None:
        return None
    label = match[1].upper()
    has_own_letters = any(map(str.isalpha, choices.labels))
    labels = choices.labels if has_own_letters or label in choices.labels else tuple(LETTERS[: len(choices.texts)])
    if label not in labels:
        return None
    index = labels.index(label)
    is_bare_label = match.re is _LABEL
    return index if is_bare_label or text_key(match[2]) == text_key(choices.texts[index]) else None


class ChoiceNotation:
    """Decides which choice each answer of one file names. Where a row is ambiguous, the whole file decides."""

    def __init__(self, configured: str | None, read_all_rows: Callable[[], Iterable[Interpretations]]) -> None:
        """`configured` is `data.first_choice`. `read_all_rows` is slow, so it is called only for an ambiguous row."""
        self._configured = None if configured is None else str(configured)
        self._read_all_rows = read_all_rows
        self._possible: set[str] | None = None

    def index(self, column: str, answer: str, choices: Choices, interpretations: Interpretations) -> int:
        """Return the index of the choice that an answer names. Raises ValueError unless it names exactly one."""
        notation = choices.notation or self._configured
        if notation in interpretations:
            return interpretations[notation]
        if notation:
            interpretations = {name: index for name, index in interpretations.items() if name not in _POSITIONAL}
        if not interpretations:
            counted = f", counted from {notation}" if notation in _POSITIONAL else ""
            raise ValueError(
                f"`{column}` is {answer[:40]!r}, and must be the letter, the text or the number{counted} "
                f"of one choice in `{choices.columns[0]}`"
            )
        indices: set[int | None] = set(interpretations.values())
        may_be_position = not interpretations.keys().isdisjoint(_POSITIONAL)
        if len(indices) > 1 or may_be_position:
            indices = {interpretations.get(name) for name in self._possible_notations()}
        index = indices.pop() if len(indices) == 1 else None
        if index is None:
            candidates = {*interpretations, *_POSITIONAL} if may_be_position else set(interpretations)
            overrides = " or ".join(f"data.first_choice={name}" for name in sorted(candidates))
            raise ValueError(
                f"`{column}` is {answer[:40]!r}, and the file does not show which choice that names; say what "
                f"stands for the first one, with {overrides}"
            )
        return index

    def _possible_notations(self) -> set[str]:
        """Return the notations that no row rules out. A row that fits none is a bad row, and no evidence."""
        if self._possible is None:
            self._possible = {"A", "text", *_POSITIONAL}
            for interpretations in filter(None, self._read_all_rows()):
                self._possible &= interpretations.keys()
        return self._possible
