"""References that are plain values."""

import re
from fractions import Fraction

from ninefold.envs.general.grading import prose, symbolic
from ninefold.envs.general.grading.quantities import HEDGE_WORDS, Quantity, parse_quantity, power_of_ten_as_float
from ninefold.envs.general.grading.question import Question
from ninefold.envs.general.grading.references.base import Reference


class Number(Reference):
    """A plain value, perhaps with a unit. The answer must be a plain value too."""

    def __init__(self, text: str, question: Question, quantity: Quantity) -> None:
        super().__init__(text, question)
        self.quantity = quantity

    def matches(self, text: str) -> bool:
        number = self._parse(text)
        if number is None or not number.equals(self.quantity):
            return False
        return self._is_spelled_as_asked(text, number) and not self._is_unsimplified(number)

    def is_stated_in(self, text: str) -> bool:
        numbers = [self._parse(statement) for statement in self._statements(text)]
        values = {number.value if number else None for number in numbers}
        return self._parse(text) is not None or (len(values) == 1 and None not in values)

    def is_bare(self, text: str) -> bool:
        number = self._parse(re.sub(r"^[A-Za-z] ?= ?", "", text))
        return number is not None and number.is_bare and ". " not in text

    def is_consistent_with(self, text: str) -> bool:
        number = self._parse(text)
        return self.accepts(text) or (number is not None and self.has_same_value(text, roughly=False))

    def is_contradicted_by(self, reason: str) -> bool:
        number = parse_quantity(reason, self.question)
        return number is not None and not number.equals(self.quantity) and not self.question.contains(number.written)

    def has_same_value(self, text: str, *, roughly: bool) -> bool:
        expected = self.quantity
        number = self._parse(text)
        if number is None:
            text = re.sub(r"(?<=\d) ?x ?(?=\d)", "*", text)
            value = symbolic.evaluate(text) if prose.is_maths(text) and re.search(r"\d|\\pi", text) else None
            if value is None:
                return False
            is_rounded = (roughly or expected.decimals > 0) and expected.is_rounding_of(value)
            return is_rounded or is_close(value, expected.value)
        if number.equals(expected) or self._is_converted(number):
            return True
        # A decimal beside a fraction is a rounding. Beside another decimal it is a hedge, unless it says so.
        for exact, rounded in ((expected, number), (number, expected)):
            may_round = roughly or (exact.fraction and rounded.decimals)
            if may_round and rounded.is_rounding_of(exact.value):
                return True
        return False

    def _statements(self, text: str) -> list[str]:
        """In "2 hours (120 minutes)", a second unit for the same amount is not a second answer."""
        statements = super()._statements(prose.without_working(text))
        numbers = [self._parse(statement) for statement in statements]
        if len(numbers) == 2 and numbers[0] and numbers[1]:
            size = numbers[0].unit.size_in(numbers[1].unit)
            if size and numbers[0].value * size == numbers[1].value:
                return [statement for statement in statements if self.matches(statement)] or statements[-1:]
        return statements

    def _parse(self, text: str) -> Quantity | None:
        if "e" in self.quantity.written.lower() or not 1 <= abs(self.quantity.value) < 10**6:
            text = power_of_ten_as_float(text)
        number = parse_quantity(ratio_as_fraction(text, self.question), self.question)
        return number or self._parse_conclusion(text)

    def _parse_conclusion(self, text: str) -> Quantity | None:
        """Read the 42 of "The product of 6 and 7 is 42", if the other numbers are the question's."""
        conclusion = prose.without_lead_in(text)
        subject = text.removesuffix(conclusion)
        if not subject.endswith((" is ", " are ", " equals ")) or HEDGE_WORDS.search(text):
            return None
        number = parse_quantity(conclusion, self.question)
        is_from_question = all(map(self.question.contains, re.findall(r"\d+", subject)))
        is_one_clause = subject.count(" is ") <= 1
        return number if number and number.is_bare and is_from_question and is_one_clause else None

    def _is_converted(self, number: Quantity) -> bool:
        size = number.unit.size_in(self.quantity.unit)
        return size is not None and number.value * size == self.quantity.value

    def _is_spelled_as_asked(self, text: str, number: Quantity) -> bool:
        """Whether the number keeps the zeros of a code such as 007, and is in digits or words where that is asked."""
        if re.fullmatch(r"0\d+", self.quantity.written) and not self.question.asks_for_amount:
            return number.written == self.quantity.written
        changes_spelling = any(map(str.isdecimal, text)) != any(map(str.isdecimal, self.text))
        return not (changes_spelling and self.question.asks_for_spelling)

    def _is_unsimplified(self, number: Quantity) -> bool:
        """Whether the number is a division or a product left undone, or the one that the question wants rewritten."""
        expected = self.quantity
        if number.written.replace(",", "") == expected.written.replace(",", ""):
            return False
        if number.fraction and number.value.denominator == 1:
            return True
        if number.is_reducible and self.question.form == "simplified":
            return True
        if number.fraction and not expected.fraction and all(map(self.question.contains, map(str, number.fraction))):
            is_mixed = abs(number.value) != Fraction(*number.fraction)
            if number.is_reducible or not (is_mixed or self.question.asks_for_fraction):
                return True
        changes_notation = self._notation(number) != self._notation(expected)
        is_product = "e" in number.written
        if changes_notation and self._has_factors_of(number):
            return True
        is_wrong_notation = changes_notation and (is_product or self.question.asks_for_conversion)
        wants_rewriting = number.is_reducible or is_wrong_notation
        return wants_rewriting and self._is_in_question(number)

    def _has_factors_of(self, number: Quantity) -> bool:
        """Whether the question holds both 6 and 10, for `6e1`, and asks for no such notation."""
        parts = re.fullmatch(r"-?([\d.,]+)e[-+]?(\d+)", number.written, re.IGNORECASE)
        if parts is None:
            return False
        power = 10 ** int(parts[2])
        has_power = self.question.contains(str(power)) or self.question.contains(f"{power:,}")
        is_asked = self.question.has_pattern(r"\bnotation\b|\bstandard form\b")
        return has_power and self.question.contains(parts[1]) and not is_asked

    def _is_in_question(self, number: Quantity) -> bool:
        in_question = (parse_quantity(text, self.question) for text in prose.expressions(self.question.normalized))
        return any(other is not None and other.written == number.written for other in in_question)

    @staticmethod
    def _notation(number: Quantity) -> tuple[object, ...]:
        return number.fraction, "e" in number.written.lower(), number.unit.symbol == "percent"


def ratio_as_fraction(text: str, question: Question) -> str:
    """Write `3:4` as `3/4`, if the question is about a ratio."""
    if re.fullmatch(r"\d+ ?: ?\d+", text) and question.has_pattern(r"\bratio\b"):
        return text.replace(":", "/")
    return text


def is_close(value: Fraction, expected: Fraction, tolerance: float = 1e-12) -> bool:
    """Whether a value is within a relative `tolerance` of the expected one."""
    return abs(value - expected) <= abs(expected) * Fraction(tolerance)
