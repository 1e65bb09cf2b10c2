"""References with several items: lists, sets, tuples and intervals."""

import re

from ninefold.envs.general.grading import notation, prose
from ninefold.envs.general.grading.question import Question
from ninefold.envs.general.grading.references.base import Reference
from ninefold.envs.general.grading.references.expressions import Assignment, Expression
from ninefold.envs.general.grading.references.literals import Text

_NEGATION = re.compile(r"\b(?:not|either|neither)\b")


class Collection(Reference):
    """A list or set, whose order is free unless the question asks for one; or a tuple or interval."""

    def __init__(self, text: str, question: Question, brackets: str, items: list[Reference]) -> None:
        super().__init__(text, question)
        self.brackets = brackets
        self.items = items

    def matches(self, text: str) -> bool:
        if self._has_same_words(text):
            return True
        if _NEGATION.search(text) and not _NEGATION.search(self.text):
            return False
        # "x = 3 or x = 8" gives two roots, but "red or blue" does not give two colours.
        if " or " in text and " or " not in self.text and all(isinstance(item, Text) for item in self.items):
            return False
        if any(self._matches_items(candidate) for candidate in _candidate_lists(text)):
            return True
        is_interval = len(self.items) == 2 and self.brackets in ("()", "[]", "[)", "(]")
        is_inequality = re.search(r"<|>|\\[lg]e", text)
        return is_interval and bool(is_inequality) and Expression(self.text, self.question).matches(text)

    def is_stated_in(self, text: str) -> bool:
        _, inside = notation.split_brackets(prose.without_lead_in(text))
        items = notation.items(inside)
        return all(any(reference.is_stated_in(item) for reference in self.items) for item in items)

    def is_bare(self, text: str) -> bool:
        return prose.without_lead_in(text) == text and self.is_stated_in(text)

    def is_consistent_with(self, text: str) -> bool:
        return self.accepts(text) or any(item.accepts(text) for item in self.items)

    def _has_same_words(self, text: str) -> bool:
        is_words = all(isinstance(item, Text) for item in self.items)
        return is_words and prose.fold_words(text) == prose.fold_words(self.text)

    def _matches_items(self, text: str) -> bool:
        brackets, inside = notation.split_brackets(text)
        is_sequence = self.brackets not in ("", "{}")
        if is_sequence and brackets != self.brackets and (brackets or not self._may_drop_brackets()):
            return False
        if not is_sequence and brackets not in ("", "{}", "[]", "()"):
            return False
        items = notation.items(inside)
        if len(items) != len(self.items):
            items = notation.items(inside, thousands=False)
        if len(items) != len(self.items):
            return False
        if is_sequence and all(re.match(r"[xyz] ?=", item) for item in items):
            items.sort()
        if is_sequence or brackets == "()" or self._is_ordered(items):
            return all(reference.accepts(item) for reference, item in zip(self.items, items, strict=True))
        return self._matches_in_any_order(items)

    def _may_drop_brackets(self) -> bool:
        """Without its brackets a point is still a point, but an interval has lost its ends."""
        return len(self.items) > 2 or (
            self.brackets == "()" and not self.question.has_pattern(r"interval|domain|range")
        )

    def _is_ordered(self, items: list[str]) -> bool:
        """Whether order matters. For `x = 3, y = 4` it does, unless the answer names its values too."""
        names = {item.name for item in self.items if isinstance(item, Assignment)}
        if len(names) > 1:
            return not all("=" in item for item in items)
        return self.brackets != "{}" and self.question.asks_for_order

    def _matches_in_any_order(self, items: list[str]) -> bool:
        unmatched = list(items)
        for reference in self.items:
            match = next((item for item in unmatched if reference.accepts(item)), None)
            if match is None:
                return False
            unmatched.remove(match)
        return True


def _candidate_lists(text: str) -> list[str]:
    """Return the text, and the text less a lead-in such as "The roots are" or `(x, y) =`."""
    rest = prose.without_lead_in(text)
    return list(dict.fromkeys([text, rest, without_membership(rest)]))


def without_membership(text: str) -> str:
    """Return the set of `x \\in [1, 2)`."""
    return re.sub(r"^\w ?(?:\\in\b|∈) ?", "", text)
