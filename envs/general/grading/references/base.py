"""The base class of reference answers. All text in this package is normalised."""

import itertools
import re
from abc import ABC, abstractmethod

from ninefold.envs.general.grading import notation, prose
from ninefold.envs.general.grading.quantities import HEDGE_WORDS, parse_quantity
from ninefold.envs.general.grading.question import Question

_ROUGHLY = re.compile(r"≈|\b(?:about|approx|roughly|round)")


class Reference(ABC):
    """A right answer. The grader calls `accepts`, and a subclass's `matches` says which statements are right."""

    is_algebra = False
    """Whether either side of an `=` can be the answer, so that variables on the left are allowed."""

    def __init__(self, text: str, question: Question) -> None:
        self.text = text
        self.question = question

    @abstractmethod
    def matches(self, text: str) -> bool:
        """Whether one statement of an answer is right."""

    def matches_conclusion(self, text: str) -> bool:
        """Whether a sentence gives the right answer, where `matches` reads only the answer alone."""
        return False

    def is_stated_in(self, text: str) -> bool:
        """Whether a sentence commits to one answer of this kind, right or wrong."""
        return prose.is_short_answer(text, self.text)

    def is_bare(self, text: str) -> bool:
        """Whether text is an answer of this kind and nothing more."""
        return prose.is_short_answer(text, self.text)

    def is_listed_among(self, neighbours: list[str]) -> bool:
        """Whether the sentences next to an answer, nearest first, make it one candidate in a list."""
        others = itertools.takewhile(self.is_bare, neighbours)
        return len({other for other in others if not self.is_consistent_with(other)}) > 1

    def is_consistent_with(self, text: str) -> bool:
        """Whether a reply may mark this text as an answer too, without that counting as a hedge."""
        return self.accepts(text)

    def is_contradicted_by(self, reason: str) -> bool:
        """Whether the reason that follows an answer gives another."""
        return False

    def has_same_value(self, text: str, *, roughly: bool) -> bool:
        """Whether text has the right value, in a form that would not do on its own. `roughly` allows a rounding."""
        return False

    def accepts(self, text: str) -> bool:
        """Whether an answer is right. It may say its value in several ways, if one matches and the rest agree."""
        if text == self.text or self.matches(text):
            return True
        brackets, inside = notation.split_brackets(text)
        if brackets in ("[]", "{}") and "," not in inside and self.matches(inside):
            return True
        statements = self._statements(text)
        others = [statement for statement in statements if not self.matches(statement)]
        roughly = bool(_ROUGHLY.search(text))
        has_match = len(others) < len(statements)
        return has_match and all(self.has_same_value(other, roughly=roughly) for other in others)

    def _statements(self, text: str) -> list[str]:
        """Return the values that text claims to be its answer: not the names and working to the left of `=`."""
        statements = []
        for form in notation.alternative_forms(text):
            sides = [side for side in notation.sides(form) if side]
            if len(sides) == 2 and len(sides[1]) == 1 and sides[1].isalpha() and not prose.is_name(sides[0]):
                # As in `4 = x`.
                sides.reverse()
            if len(sides) > 1 and not self._is_working(sides[:-1]):
                return []
            statements += [side for side in sides[:-1] if self._is_result(side, sides[-1])]
            statements += sides[-1:]
        return statements

    def _is_working(self, sides: list[str]) -> bool:
        """Whether the sides before a result lead to it, unlike those of `2x = 4` and `x = 3, x = 4`."""
        if HEDGE_WORDS.search(sides[0]) or any(len(notation.items(side)) > 1 for side in sides[1:]):
            return False
        if any(re.search(r"\d(?:[,;]| and)? [A-Za-z]$", side) for side in sides):
            return False
        left = "".join(prose.expressions(sides[0])[-1:])
        has_unknown = re.search(r"\d[a-z]\b|\b[a-z] ?[-+*/^]|[-+*/] ?[a-z]\b", left)
        if not has_unknown or not self.question.text or self.is_algebra:
            return True
        # "Find x + y" asks for that sum. "Solve 2x = 8" does not ask for 2x.
        return self.question.contains(left) and not self.question.contains(f"{left} =")

    def _is_result(self, side: str, last: str) -> bool:
        """Whether a side before the last is itself a value. "3 boxes = 36 eggs" has only one."""
        number = parse_quantity(side, self.question)
        if not number or not number.is_bare:
            return self.is_algebra and self.matches(side)
        final = parse_quantity(last, self.question)
        return not final or number.unit.is_compatible_with(final.unit) or number.unit.size_in(final.unit) is not None
