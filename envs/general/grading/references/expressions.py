"""References that are algebra: expressions, equations and named values."""

import re
from fractions import Fraction

from ninefold.envs.general.grading import notation, prose, symbolic
from ninefold.envs.general.grading.notation import squashed
from ninefold.envs.general.grading.quantities import DOUBT, read_quantity
from ninefold.envs.general.grading.question import Question
from ninefold.envs.general.grading.references.base import Reference
from ninefold.envs.general.grading.references.numeric import is_close
from ninefold.envs.general.grading.units import Unit, read_unit

_MAX_QUESTION_EXPRESSIONS = 8


class Expression(Reference):
    """Algebra, an exact constant, an equation or a set, which math-verify compares."""

    is_algebra = True

    def __init__(self, text: str, question: Question) -> None:
        super().__init__(text, question)
        self.expression, self.unit = _split_unit(text, question)

    def matches(self, text: str) -> bool:
        given, unit = _split_unit(self._find(text) or "", self.question)
        if not given or not unit.fits(self.unit):
            return False
        if squashed(given) == squashed(self.expression):
            return True
        if prose.is_code(given) or ("=" in given and "=" not in self.expression) or "≈" in given:
            return False
        number = read_quantity(given, self.question)
        if number and number.is_float and self._is_value(number.value):
            return True
        if not symbolic.equal(_as_union(given), _as_union(self.expression)):
            return False
        asked = [text for text in prose.expressions(self.question.tidied) if prose.is_maths(text)]
        asked += [side for text in asked if "=" in text for side in notation.sides(text)]
        return not symbolic.is_unworked(given, self.expression, self.question.form, *asked[-_MAX_QUESTION_EXPRESSIONS:])

    def is_stated_in(self, text: str) -> bool:
        found = self._find(text)
        return found is not None and (prose.is_maths(found) or read_quantity(found, self.question) is not None)

    def is_bare(self, text: str) -> bool:
        return self.is_stated_in(text) and self._find(text) == text

    def allows(self, text: str) -> bool:
        return self.accepts(text) or self.restates(text, roughly=False)

    def is_contradicted_by(self, reason: str) -> bool:
        found = self._find(reason) or ""
        is_other = prose.is_maths(found) and "=" not in found and not self.question.contains(found)
        return is_other and not self.allows(found)

    def restates(self, text: str, *, roughly: bool) -> bool:
        number = read_quantity(text, self.question)
        if number is None:
            return prose.is_maths(text) and symbolic.equal(text, self.expression)
        value = symbolic.evaluate(self.expression)
        return value is not None and (roughly or number.decimals > 0) and number.is_rounding_of(value)

    def _is_value(self, number: Fraction) -> bool:
        value = symbolic.evaluate(self.expression)
        return value is not None and is_close(number, value, tolerance=1e-6)

    def _find(self, text: str) -> str | None:
        """Return the one expression in a sentence. Names, and parts of the question, may come before it."""
        if " or " in text and re.search(r"<|>|\\[lg]e", text):
            return prose.without_lead_in(text)
        found = prose.expressions(text)
        if not found or DOUBT.search(text) or re.search(r"\b(?:not|twice|half|times|plus|minus|squared)\b", text):
            return None
        values = [expression for expression in found if not prose.is_name(expression)] or found
        return values[-1] if all(map(self.question.contains, values[:-1])) else None


class Assignment(Reference):
    """A named value, such as `x = 4`. The name may be left out, but not changed."""

    def __init__(self, text: str, question: Question, name: str, value: Reference) -> None:
        super().__init__(text, question)
        self.name = squashed(name)
        self.value = value

    def accepts(self, text: str) -> bool:
        if all(map(self._has_right_name, notation.ways(text))):
            return self.value.accepts(text)
        # A line or a curve has other equations, but `2x = 8` is `x = 4` unsolved.
        return isinstance(self.value, Expression) and Expression(self.text, self.question).matches(text)

    def matches(self, text: str) -> bool:
        return self.accepts(text)

    def is_stated_in(self, text: str) -> bool:
        return self.value.is_stated_in(text)

    def is_bare(self, text: str) -> bool:
        return self.value.is_bare(notation.sides(text)[-1])

    def _has_right_name(self, text: str) -> bool:
        sides = notation.sides(text)
        if "=" not in text or squashed(sides[-1]) == self.name:
            return True
        if len(sides[-1]) == 1 and sides[-1].isalpha() and not prose.is_name(sides[0]):
            return False
        left = "".join(prose.expressions(prose.without_lead_in(sides[0]))[-1:])
        has_variable = prose.is_name(left) or re.search(r"(?<![\\a-z])[A-Za-z]", left)
        return squashed(left) == self.name or not has_variable


def _split_unit(text: str, question: Question) -> tuple[str, Unit]:
    """Split a constant such as `2\\sqrt{3} cm` into its value and unit."""
    match = re.fullmatch(r"((?:\\[a-z]+|sqrt|pi|[^A-Za-z])+?) ([A-Za-z].*)", text)
    unit = read_unit(match[2], question) if match and re.search(r"(?:[\d})]|pi) ?$", match[1]) else None
    if match and unit and (unit.powers or len(match[2]) > 3) and not re.search(r"(?<![\^{-])\d", match[2]):
        return match[1].strip(), unit
    return text, Unit()


def _as_union(text: str) -> str:
    """Write `x < 1 or x > 2` as a list, which is how math-verify reads it."""
    return text.replace(" or ", ", ")
