"""References that are algebra: expressions, equations and named values."""

import re
from fractions import Fraction

from ninefold.envs.general.grading import notation, prose, symbolic
from ninefold.envs.general.grading.notation import compact
from ninefold.envs.general.grading.quantities import HEDGE_WORDS, parse_quantity
from ninefold.envs.general.grading.question import Question
from ninefold.envs.general.grading.references.base import Reference
from ninefold.envs.general.grading.references.numeric import is_close
from ninefold.envs.general.grading.units import Unit, parse_unit

_MAX_QUESTION_EXPRESSIONS = 8


class Expression(Reference):
    """Algebra, an exact constant, an equation or a set, which math-verify compares."""

    is_algebra = True

    def __init__(self, text: str, question: Question) -> None:
        super().__init__(text, question)
        self.expression, self.unit = _split_unit(text, question)

    def matches(self, text: str) -> bool:
        given, unit = _split_unit(self._find_expression(text) or "", self.question)
        if not given or not unit.is_compatible_with(self.unit):
            return False
        if compact(given) == compact(self.expression):
            return True
        if prose.is_identifier(given) or ("=" in given and "=" not in self.expression) or "≈" in given:
            return False
        number = parse_quantity(given, self.question)
        if number and number.is_float and self._is_value(number.value):
            return True
        if not symbolic.equal(_as_union(given), _as_union(self.expression)):
            return False
        in_question = [text for text in prose.expressions(self.question.normalized) if prose.is_maths(text)]
        in_question += [side for text in in_question if "=" in text for side in notation.sides(text)]
        in_question = in_question[-_MAX_QUESTION_EXPRESSIONS:]
        return not symbolic.is_unsimplified(given, self.expression, self.question.form, *in_question)

    def is_stated_in(self, text: str) -> bool:
        found = self._find_expression(text)
        return found is not None and (prose.is_maths(found) or parse_quantity(found, self.question) is not None)

    def is_bare(self, text: str) -> bool:
        return self.is_stated_in(text) and self._find_expression(text) == text

    def is_consistent_with(self, text: str) -> bool:
        return self.accepts(text) or self.has_same_value(text, roughly=False)

    def is_contradicted_by(self, reason: str) -> bool:
        found = self._find_expression(reason) or ""
        is_other = prose.is_maths(found) and "=" not in found and not self.question.contains(found)
        return is_other and not self.is_consistent_with(found)

    def has_same_value(self, text: str, *, roughly: bool) -> bool:
        number = parse_quantity(text, self.question)
        if number is None:
            return prose.is_maths(text) and symbolic.equal(text, self.expression)
        value = symbolic.evaluate(self.expression)
        return value is not None and (roughly or number.decimals > 0) and number.is_rounding_of(value)

    def _is_value(self, number: Fraction) -> bool:
        value = symbolic.evaluate(self.expression)
        return value is not None and is_close(number, value, tolerance=1e-6)

    def _find_expression(self, text: str) -> str | None:
        """Return the one expression in a sentence. Names, and parts of the question, may come before it."""
        if " or " in text and re.search(r"<|>|\\[lg]e", text):
            return prose.without_lead_in(text)
        found = prose.expressions(text)
        if not found or HEDGE_WORDS.search(text) or re.search(r"\b(?:not|twice|half|times|plus|minus|squared)\b", text):
            return None
        values = [expression for expression in found if not prose.is_name(expression)] or found
        return values[-1] if all(map(self.question.contains, values[:-1])) else None


class Assignment(Reference):
    """A named value, such as `x = 4`. The name may be left out, but not changed."""

    def __init__(self, text: str, question: Question, name: str, value: Reference) -> None:
        super().__init__(text, question)
        self.name = compact(name)
        self.value = value

    def accepts(self, text: str) -> bool:
        if all(map(self._has_right_name, notation.alternative_forms(text))):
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
        if "=" not in text or compact(sides[-1]) == self.name:
            return True
        if len(sides[-1]) == 1 and sides[-1].isalpha() and not prose.is_name(sides[0]):
            return False
        left = "".join(prose.expressions(prose.without_lead_in(sides[0]))[-1:])
        has_variable = prose.is_name(left) or re.search(r"(?<![\\a-z])[A-Za-z]", left)
        return compact(left) == self.name or not has_variable


def _split_unit(text: str, question: Question) -> tuple[str, Unit]:
    """Split a constant such as `2\\sqrt{3} cm` into its value and unit."""
    match = re.fullmatch(r"((?:\\[a-z]+|sqrt|pi|[^A-Za-z])+?) ([A-Za-z].*)", text)
    if not match or not re.search(r"(?:[\d})]|pi) ?$", match[1]):
        return text, Unit()
    constant, rest = match.groups()
    unit = parse_unit(rest, question)
    has_number = re.search(r"(?<![\^{-])\d", rest)
    if unit and (unit.powers or len(rest) > 3) and not has_number:
        return constant.strip(), unit
    return text, Unit()


def _as_union(text: str) -> str:
    """Write `x < 1 or x > 2` as a list, which is how math-verify reads it."""
    return text.replace(" or ", ", ")
