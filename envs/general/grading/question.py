"""What a question's wording means for its answer: its variables, an order, a form, and what counts as a copy."""

import re
from dataclasses import dataclass
from functools import cached_property

from ninefold.envs.general.grading.notation import TEXT_COMMAND, compact, normalize

_MAX_CHARACTERS = 4000
_ORDER = re.compile(
    r"(?<!any )\border(?:ed)?\b(?! to\b| does(?: not|n't) matter| is not| of\b)|\border of the\b"
    r"|\b(?:sort(?:ed|ing)?(?! of)|rank|(?:re)?arrange|ascending|descending|respectively|sequence)\b"
    r"|\brevers(?:ed?|ing|al)\b|\bbackwards?\b|\bback to front\b"
    r"|\b(?:alphabeti[csz]|chronolog|coordinates)|\b\w+est to (?:the )?(?:\w+est|least|most|last)\b"
    r"|\b(?:least|first|most) to |\b(?:next|first|last) \w+ (?:terms|numbers|letters|digits)\b",
    re.IGNORECASE,
)
_FORMS = {
    "factored": r"\bfactor(?:i[sz]e|ed|i[sz]ation)?\b(?! of)",
    "expanded": r"\bexpand|\bmultiply out\b",
    "simplified": r"\bsimpl(?:if|est)|\blowest terms\b|\breduce|\brationali[sz]e",
}
_CONVERSION = re.compile(
    r"\b(?:convert|express|(?:re)?write)\b|\b(?:as|to) an? (?:decimal|percent|fraction|mixed|improper)|\bnotation\b",
    re.IGNORECASE,
)
_FRACTION = re.compile(
    r"\b(?:fractions?|ratios?|proportion|probabilit\w+|chances?|odds|(?:what|which|the|a) (?:share|part|portion))\b"
    r"|\bsolve\b[^=\n]{0,80}=",
    re.IGNORECASE,
)
_SPELLING = re.compile(
    r"\b(?:in|into|as|to|using|with) (?:an? )?(?:digits|figures|numerals?|numbers?|words|standard form)\b",
    re.IGNORECASE,
)
_LETTER = r"(?<![A-Za-z\\/'])(?<!\d )([A-Za-z])(?![A-Za-z/])"
_VARIABLE_USES = (
    rf"{_LETTER}(?:\^\{{?\d\}}?)?(?: ?[+=*]| - |-\d)",
    rf"(?:[+=*] ?| - )\d*{_LETTER}",
    rf"\${_LETTER}\$",
    rf"\bin terms of {_LETTER}(?:,? (?:and )?{_LETTER})?(?:,? and {_LETTER})?",
)


@dataclass(frozen=True)
class Question:
    """The question that an answer is graded against. Its text may be empty."""

    text: str = ""
    known_units: frozenset[str] = frozenset()
    """Letters that the answers set in `\\text`, which makes them units whatever the question does with them."""
    known_variables: frozenset[str] = frozenset()
    """Letters that the reference uses in algebra."""

    @classmethod
    def with_answers(cls, text: str, given: str, expected: str) -> "Question":
        """Build the question, with what the typesetting of the two answers says about their letters."""
        units = "".join(TEXT_COMMAND.findall(f"{given} {expected}"))
        variables = []
        if re.search(r"\\(?:[dt]?frac|sqrt|pi)", expected):
            variables = re.findall(r"(?<![A-Za-z\\/])[A-Za-z](?![A-Za-z/])", TEXT_COMMAND.sub("", expected))
        return cls(text, frozenset(units), frozenset(variables))

    @cached_property
    def normalized(self) -> str:
        """The normalised text. Of a very long question, only the end."""
        return normalize(self.text[-_MAX_CHARACTERS:])

    @cached_property
    def variables(self) -> frozenset[str]:
        """The letters that stand for values, so that `6m` is not six metres."""
        text = self.text[-_MAX_CHARACTERS:]
        uses = (use for pattern in _VARIABLE_USES for use in re.finditer(pattern, text))
        letters = {letter for use in uses for letter in use.groups() if letter}
        return (self.known_variables | letters) - self.known_units

    @property
    def asks_for_order(self) -> bool:
        return bool(_ORDER.search(self.text))

    @property
    def asks_for_conversion(self) -> bool:
        return bool(_CONVERSION.search(self.text))

    @property
    def asks_for_fraction(self) -> bool:
        """Whether a fraction is a finished answer, as it is for a share, a chance or an equation's root."""
        return bool(_FRACTION.search(self.text)) or self.form == "simplified"

    @property
    def asks_for_amount(self) -> bool:
        """Whether the answer is a quantity, so that zeros before it are padding, as in AIME's keys, and no code."""
        is_calculation = self.has_pattern(r"\$|\b(?:find|compute|calculate|how (?:many|much))\b")
        return is_calculation and not self.has_pattern(r"\b(?:code|pin|zip|binary|string|leading zero|last \w+ digits)")

    @property
    def asks_for_spelling(self) -> bool:
        """Whether it matters if a number is in digits or in words."""
        return bool(_SPELLING.search(self.text))

    @property
    def form(self) -> str:
        """The form that is asked for: "factored", "expanded", "simplified" or ""."""
        return next((form for form, pattern in _FORMS.items() if self.has_pattern(pattern)), "")

    def has_pattern(self, pattern: str) -> bool:
        """Whether a regular expression matches anywhere in the question, whatever the case."""
        return bool(re.search(pattern, self.text, re.IGNORECASE))

    def contains(self, text: str) -> bool:
        """Whether normalised text is in the question, however it is spaced, and not as part of a longer number."""
        text = compact(text)
        if text not in self._compact_text:
            return False
        before = r"(?<!\d)" if text[:1].isdecimal() else ""
        after = r"(?!\d)" if text[-1:].isdecimal() else ""
        return bool(re.search(before + re.escape(text) + after, self._compact_text))

    @cached_property
    def _compact_text(self) -> str:
        return compact(self.normalized)
