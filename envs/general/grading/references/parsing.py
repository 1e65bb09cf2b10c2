"""Parsing a reference answer into the `Reference` class of its kind."""

import re

from ninefold.envs.general.grading import notation, prose
from ninefold.envs.general.grading.dates import parse_date_or_time
from ninefold.envs.general.grading.notation import compact
from ninefold.envs.general.grading.quantities import Quantity, parse_quantity, power_of_ten_as_float
from ninefold.envs.general.grading.question import Question
from ninefold.envs.general.grading.references.base import Reference
from ninefold.envs.general.grading.references.collection import Collection, without_membership
from ninefold.envs.general.grading.references.expressions import Assignment, Expression
from ninefold.envs.general.grading.references.literals import Date, Formula, Text, parse_formula
from ninefold.envs.general.grading.references.numeric import Number, ratio_as_fraction


def parse_reference(text: str, question: Question) -> Reference:
    """Return normalised text as a date, a number, a collection, an assignment, a formula, algebra or words."""
    text = without_membership(text)
    quantity = parse_quantity(power_of_ten_as_float(ratio_as_fraction(text, question)), question)
    date_or_time = parse_date_or_time(text, question)
    if date_or_time and not date_or_time.rest and not (quantity and quantity.fraction):
        return Date(text, question, date_or_time)
    if quantity and quantity.is_bare and not _is_title_or_term(text, quantity):
        return Number(text, question, quantity)
    brackets, inside = notation.split_brackets(text)
    items = notation.items(inside, thousands=not brackets or ", " in inside)
    is_inequality = re.search(r"<|>|\\[lg]e|\\mid|\|", inside) or (brackets == "{}" and ":" in inside)
    if len(items) > 1 and all(items) and not is_inequality:
        return Collection(text, question, brackets, [parse_reference(item, question) for item in items])
    sides = notation.sides(text)
    if len(sides) > 1 and all(sides) and prose.is_name(sides[0]):
        return Assignment(text, question, sides[0], parse_reference(sides[1], question))
    is_numeral_in_a_base = re.fullmatch(r"\d+_\{?\d+\}?", text)
    if is_numeral_in_a_base or (parse_formula(text) and re.search(r"[\d^]", text)):
        return Formula(text, question)
    is_product = 1 < len(compact(text)) <= 3 and set(compact(text)) <= question.variables
    if is_product or prose.is_maths(text):
        return Expression(text, question)
    return Text(text, question)


def _is_title_or_term(text: str, quantity: Quantity) -> bool:
    """Whether the number is part of a name such as "10 Downing Street", or the coefficient of `2N`."""
    return bool((quantity.unit.nouns and re.search(r" [A-Z][a-z]", text)) or re.fullmatch(r"\d+[A-Z]", text))
