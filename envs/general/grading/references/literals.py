"""References that are compared as written: words, chemical formulas and dates."""

import re

from ninefold.envs.general.grading import prose
from ninefold.envs.general.grading.conclusions import conclusion_of
from ninefold.envs.general.grading.dates import Moment, read_moment
from ninefold.envs.general.grading.notation import squashed, unquoted
from ninefold.envs.general.grading.quantities import DOUBT
from ninefold.envs.general.grading.question import Question
from ninefold.envs.general.grading.references.base import Reference

_FORMULA = re.compile(r"\(?[A-Z][a-z]?(?:[A-Z][a-z]?|[\d()\[\]])*[+-]?")
_COMMON_LABELS = frozenset("yes no true false positive negative neutral valid invalid".split())


class Text(Reference):
    """Words, a label or a code."""

    def matches(self, text: str) -> bool:
        if len(self.text) == 1:
            return text == self.text
        if self.question.says(r"\b(?:formula|symbol|element|compound|molecule|ion)\b"):
            # CO is not Co.
            formulas = [read_formula(text), read_formula(self.text)]
            if all(formulas) and (len(self.text) <= 2 or not self.text.isalpha()):
                return formulas[0] == formulas[1]
        if (prose.is_code(self.text) or read_formula(self.text)) and _without_scripts(text) == _without_scripts(
            self.text
        ):
            return True
        return prose.folded(text) == prose.folded(self.text) != ""

    def is_concluded_by(self, text: str) -> bool:
        conclusion = conclusion_of(text, self.question)
        return conclusion is not None and self.matches(unquoted(conclusion))

    def is_stated_in(self, text: str) -> bool:
        return super().is_stated_in(text) or self._concludes_another(text)

    def is_listed_among(self, neighbours: list[str]) -> bool:
        if any(map(self._concludes_another, neighbours)):
            return True
        nearest = "".join(neighbours[:1])
        is_label = prose.folded(nearest) in _COMMON_LABELS or self._is_offered(nearest)
        return (is_label and self.is_bare(nearest) and not self.accepts(nearest)) or super().is_listed_among(neighbours)

    def _concludes_another(self, text: str) -> bool:
        """Whether a sentence gives another label, or another name where the reference is one."""
        other = unquoted(conclusion_of(text, self.question) or "")
        if not self.is_bare(other) or self.matches(other):
            return False
        if prose.folded(other) in _COMMON_LABELS:
            return prose.folded(self.text) in _COMMON_LABELS
        labels = [rf"\b{re.escape(label)}\b" for label in (other, self.text)]
        if any(self.question.says("[^.?!\n]{0,200}".join(pair)) for pair in (labels, labels[::-1])):
            return True
        return other[0].isupper() and self.text[0].isupper() and not self.question.contains(other)

    def _is_offered(self, text: str) -> bool:
        """Whether the question names both this text and the reference, as it does a choice of labels."""
        return all(self.question.says(rf"\b{re.escape(label)}\b") for label in (text, self.text))


class Formula(Reference):
    """A chemical formula, or a code like one. Subscripts may be set in any way, and order and case matter."""

    def matches(self, text: str) -> bool:
        text = prose.without_lead_in(text) if not DOUBT.search(text) and " not " not in text else text
        if text.islower():
            return _without_scripts(text) == _without_scripts(self.text).lower()
        return _without_scripts(text) == _without_scripts(self.text)

    def is_stated_in(self, text: str) -> bool:
        return bool(read_formula(prose.without_lead_in(text)))


class Date(Reference):
    """A date, or a time of day."""

    def __init__(self, text: str, question: Question, moment: Moment) -> None:
        super().__init__(text, question)
        self.moment = moment

    def matches(self, text: str) -> bool:
        moment = self._read(text)
        return moment is not None and moment.equals(self.moment)

    def is_stated_in(self, text: str) -> bool:
        return self._read(text) is not None

    def is_bare(self, text: str) -> bool:
        moment = self._read(text)
        return moment is not None and not moment.rest

    def _read(self, text: str) -> Moment | None:
        moment = read_moment(text, self.question)
        is_alone = moment and not re.search(r"\d|\b(?:not|before|after)\b", moment.rest) and not DOUBT.search(text)
        return moment if is_alone else None


def read_formula(text: str) -> str | None:
    formula = _without_scripts(text)
    return formula if _FORMULA.fullmatch(formula) and not re.search(r"[A-Za-z]{2} [A-Za-z\d]{2}", text) else None


def _without_scripts(text: str) -> str:
    """Set subscripts and a charge on the line. The base of a numeral, as in `101_2`, may be left out."""
    text = re.sub(r"^(\d+)_\d+$", r"\1", squashed(text))
    return re.sub(r"_|\^(?=\d?[+-]$)", "", text)
