"""References that are compared as written: words, chemical formulas and dates."""

import re

from ninefold.envs.general.grading import prose
from ninefold.envs.general.grading.conclusions import conclusion_of
from ninefold.envs.general.grading.dates import DateOrTime, parse_date_or_time
from ninefold.envs.general.grading.notation import compact, strip_quotes
from ninefold.envs.general.grading.quantities import HEDGE_WORDS
from ninefold.envs.general.grading.question import Question
from ninefold.envs.general.grading.references.base import Reference

_FORMULA = re.compile(r"\(?[A-Z][a-z]?(?:[A-Z][a-z]?|[\d()\[\]])*[+-]?")
_COMMON_LABELS = frozenset("yes no true false positive negative neutral valid invalid".split())


class Text(Reference):
    """Words, a label or a code."""

    def matches(self, text: str) -> bool:
        if len(self.text) == 1:
            return text == self.text
        if self.question.has_pattern(r"\b(?:formula|symbol|element|compound|molecule|ion)\b"):
            # CO is not Co.
            formulas = [parse_formula(text), parse_formula(self.text)]
            if all(formulas) and (len(self.text) <= 2 or not self.text.isalpha()):
                return formulas[0] == formulas[1]
        may_have_scripts = prose.is_identifier(self.text) or parse_formula(self.text)
        if may_have_scripts and _without_scripts(text) == _without_scripts(self.text):
            return True
        words = prose.fold_words(self.text)
        return bool(words) and prose.fold_words(text) == words

    def matches_conclusion(self, text: str) -> bool:
        conclusion = conclusion_of(text, self.question)
        return conclusion is not None and self.matches(strip_quotes(conclusion))

    def is_stated_in(self, text: str) -> bool:
        return super().is_stated_in(text) or self._concludes_another(text)

    def is_listed_among(self, neighbours: list[str]) -> bool:
        if any(map(self._concludes_another, neighbours)):
            return True
        nearest = "".join(neighbours[:1])
        is_label = prose.fold_words(nearest) in _COMMON_LABELS or self._is_offered(nearest)
        if is_label and self.is_bare(nearest) and not self.accepts(nearest):
            return True
        return super().is_listed_among(neighbours)

    def _concludes_another(self, text: str) -> bool:
        """Whether a sentence gives another label, or another name where the reference is one."""
        other = strip_quotes(conclusion_of(text, self.question) or "")
        if not self.is_bare(other) or self.matches(other):
            return False
        if prose.fold_words(other) in _COMMON_LABELS:
            return prose.fold_words(self.text) in _COMMON_LABELS
        labels = [rf"\b{re.escape(label)}\b" for label in (other, self.text)]
        in_one_sentence = ["[^.?!\n]{0,200}".join(pair) for pair in (labels, labels[::-1])]
        if any(map(self.question.has_pattern, in_one_sentence)):
            return True
        return other[0].isupper() and self.text[0].isupper() and not self.question.contains(other)

    def _is_offered(self, text: str) -> bool:
        """Whether the question names both this text and the reference, as it does a choice of labels."""
        return all(self.question.has_pattern(rf"\b{re.escape(label)}\b") for label in (text, self.text))


class Formula(Reference):
    """A chemical formula, or a code like one. Subscripts may be set in any way, and order and case matter."""

    def matches(self, text: str) -> bool:
        if not HEDGE_WORDS.search(text) and " not " not in text:
            text = prose.without_lead_in(text)
        if text.islower():
            return _without_scripts(text) == _without_scripts(self.text).lower()
        return _without_scripts(text) == _without_scripts(self.text)

    def is_stated_in(self, text: str) -> bool:
        return bool(parse_formula(prose.without_lead_in(text)))


class Date(Reference):
    """A date, or a time of day."""

    def __init__(self, text: str, question: Question, date_or_time: DateOrTime) -> None:
        super().__init__(text, question)
        self.date_or_time = date_or_time

    def matches(self, text: str) -> bool:
        date_or_time = self._parse(text)
        return date_or_time is not None and date_or_time.equals(self.date_or_time)

    def is_stated_in(self, text: str) -> bool:
        return self._parse(text) is not None

    def is_bare(self, text: str) -> bool:
        date_or_time = self._parse(text)
        return date_or_time is not None and not date_or_time.rest

    def _parse(self, text: str) -> DateOrTime | None:
        """Return the date or time that text states, if it has no other number and does not hedge."""
        found = parse_date_or_time(text, self.question)
        if found is None or re.search(r"\d|\b(?:not|before|after)\b", found.rest) or HEDGE_WORDS.search(text):
            return None
        return found


def parse_formula(text: str) -> str | None:
    """Return text as a chemical formula with its subscripts on the line, or None if it is not shaped like one."""
    formula = _without_scripts(text)
    has_words = re.search(r"[A-Za-z]{2} [A-Za-z\d]{2}", text)
    return formula if _FORMULA.fullmatch(formula) and not has_words else None


def _without_scripts(text: str) -> str:
    """Set subscripts and a charge on the line. The base of a numeral, as in `101_2`, may be left out."""
    text = re.sub(r"^(\d+)_\d+$", r"\1", compact(text))
    return re.sub(r"_|\^(?=\d?[+-]$)", "", text)
