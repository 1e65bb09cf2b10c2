"""Which written tasks are kept. Each filter gives its reason for dropping one, or None."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ninefold.envs.general.answers import grade
from ninefold.envs.general.corpus import Passage, has_phrase, words

_MOST_ANSWER_WORDS = 5
_GROUNDED_SHARE = 0.6
_ALIKE_SHARE = 0.8
_COMMON = frozenset(
    "a an and are as at be by called can did do does for from has have how in is it its many much of on or that the "
    "their they this to was were what when where which who why with".split()
)


@dataclass(frozen=True)
class Draft:
    kind: str
    lineage: list[str]
    passage: Passage
    question: str
    answer: str


class Lookalikes:
    """Finds whether some text has nearly all of a question's own words."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._holders: dict[str, list[int]] = defaultdict(list)
        self._count = 0
        for text in texts:
            self.add(text)

    def add(self, text: str) -> None:
        self._count += 1
        for word in _content(text):
            self._holders[word].append(self._count)

    def __contains__(self, question: str) -> bool:
        own = _content(question)
        shared = Counter(holder for word in own for holder in self._holders.get(word, ()))
        return max(shared.values(), default=0) >= _ALIKE_SHARE * len(own)


def fault(draft: Draft) -> str | None:
    question, answer, text = draft.question, draft.answer, draft.passage.text
    own = _content(question)
    shaped = question.endswith("?") and question.count("?") == 1 and len(own) >= 2
    short = _content(answer) and len(words(answer)) <= _MOST_ANSWER_WORDS and grade(f"Answer: {answer}", answer).passed
    leans_on_text = draft.kind == "research" and re.search(r"(?i)\b(?:the|this) (?:text|passage)\b", question)
    if not (shaped and short) or leans_on_text or _content(answer) <= own:
        return "ill_formed"
    if not has_phrase(text, answer) or len(own & _content(" ".join(draft.passage))) < _GROUNDED_SHARE * len(own):
        return "ungrounded"
    return None


def agree(answer: str, second: str) -> bool:
    return _content(answer) == _content(second)


def _content(text: str) -> set[str]:
    return {word.removesuffix("s") for word in words(text) if word not in _COMMON}
