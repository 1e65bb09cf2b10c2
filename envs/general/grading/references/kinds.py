"""Telling which kind a reference answer is."""

import re

from ninefold.envs.general.grading import notation, prose
from ninefold.envs.general.grading.dates import read_moment
from ninefold.envs.general.grading.notation import squashed
from ninefold.envs.general.grading.quantities import Quantity, read_quantity, with_power_of_ten
from ninefold.envs.general.grading.question import Question
from ninefold.envs.general.grading.references.base import Reference
from ninefold.envs.general.grading.references.expressions import Assignment, Expression
from ninefold.envs.general.grading.references.lists import Collection, without_membership
from ninefold.envs.general.grading.references.literals import Date, Formula, Text, read_formula
from ninefold.envs.general.grading.references.numeric import Number, ratio_as_fraction


def read_reference(text: str, question: Question) -> Reference:
    """Return the reference of the kind that tidy text is."""
    text = without_membership(text)
    quantity = read_quantity(with_power_of_ten(ratio_as_fraction(text, question)), question)
    moment = read_moment(text, question)
    if moment and not moment.rest and not (quantity and quantity.fraction):
        return Date(text, question, moment)
    if quantity and quantity.is_bare and not _is_title_or_term(text, quantity):
        return Number(text, question, quantity)
    brackets, inside = notation.bracketed(text)
    items = notation.items(inside, thousands=not brackets or ", " in inside)
    is_inequality = re.search(r"<|>|\\[lg]e|\\mid|\|", inside) or (brackets == "{}" and ":" in inside)
    if len(items) > 1 and all(items) and not is_inequality:
        return Collection(text, question, brackets, [read_reference(item, question) for item in items])
    sides = notation.sides(text)
    if len(sides) > 1 and all(sides) and prose.is_name(sides[0]):
        return Assignment(text, question, sides[0], read_reference(sides[1], question))
    is_numeral_in_a_base = re.fullmatch(r"\d+_\{?\d+\}?", text)
    if is_numeral_in_a_base or (read_formula(text) and re.search(r"[\d^]", text)):
        return Formula(text, question)
    is_product = 1 < len(squashed(text)) <= 3 and set(squashed(text)) <= question.variables
    if is_product or prose.is_maths(text):
        return Expression(text, question)
    return Text(text, question)


def _is_title_or_term(text: str, quantity: Quantity) -> bool:
    """Whether the number is part of a name such as "10 Downing Street", or the coefficient of `2N`."""
    return bool((quantity.unit.nouns and re.search(r" [A-Z][a-z]", text)) or re.fullmatch(r"\d+[A-Z]", text))
