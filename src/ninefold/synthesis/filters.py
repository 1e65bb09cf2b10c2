"""The filters that decide which written tasks are kept. They compare words, not meanings."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ninefold.envs.general.corpus import Passage, has_phrase, split_words
from ninefold.envs.general.grading.grader import grade

_MAX_ANSWER_WORDS = 5
_GROUNDED_SHARE = 0.6
"""The share of a question's content words that its passage must have."""
_DUPLICATE_SHARE = 0.8
"""The share of a question's content words that makes another text its duplicate."""
_MENTIONS_THE_PASSAGE = re.compile(r"(?i)\b(?:the|this) (?:text|passage)\b")
_STOP_WORDS = frozenset(
    "a an and are as at be by called can did do does for from has have how in is it its many much of on or that the "
    "their they this to was were what when where which who why with".split()
)


@dataclass(frozen=True)
class Draft:
    """A task as the model wrote it, before the filters."""

    kind: str
    """`question` or `research`."""
    lineage: list[str]
    """The concept that it is about, then that concept's ancestors."""
    passage: Passage
    question: str
    answer: str


class NearDuplicates:
    """A set of texts. A question is `in` it if some text has nearly all of the question's content words."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._texts_by_word: dict[str, list[int]] = defaultdict(list)
        self._count = 0
        for text in texts:
            self.add(text)

    def add(self, text: str) -> None:
        self._count += 1
        for word in _content_words(text):
            self._texts_by_word[word].append(self._count)

    def __contains__(self, question: str) -> bool:
        question_words = _content_words(question)
        shared_by_text = Counter[int]()
        for word in question_words:
            shared_by_text.update(self._texts_by_word.get(word, ()))
        return max(shared_by_text.values(), default=0) >= _DUPLICATE_SHARE * len(question_words)


def drop_reason(draft: Draft) -> str | None:
    """Return why a draft is dropped on its own account, `ill_formed` or `ungrounded`, or None if it is sound."""
    if not _is_well_formed(draft):
        return "ill_formed"
    if not _is_grounded(draft):
        return "ungrounded"
    return None


def same_answer(first: str, second: str) -> bool:
    """Whether two answers have the same content words."""
    return _content_words(first) == _content_words(second)


def _is_well_formed(draft: Draft) -> bool:
    """Whether it is one question, with a short answer that the grader can read and the question does not give away."""
    question_words = _content_words(draft.question)
    answer_words = _content_words(draft.answer)
    if not draft.question.endswith("?") or draft.question.count("?") != 1 or len(question_words) < 2:
        return False
    if not answer_words or len(split_words(draft.answer)) > _MAX_ANSWER_WORDS or answer_words <= question_words:
        return False
    # A research task is not shown its passage.
    if draft.kind == "research" and _MENTIONS_THE_PASSAGE.search(draft.question):
        return False
    return grade(f"Answer: {draft.answer}", draft.answer).passed


def _is_grounded(draft: Draft) -> bool:
    """Whether the passage has the answer, and most of the question's content words."""
    question_words = _content_words(draft.question)
    shared = question_words & _content_words(f"{draft.passage.title} {draft.passage.text}")
    return has_phrase(draft.passage.text, draft.answer) and len(shared) >= _GROUNDED_SHARE * len(question_words)


def _content_words(text: str) -> set[str]:
    """Return the words that are not stop words, without a plural s."""
    return {word.removesuffix("s") for word in split_words(text) if word not in _STOP_WORDS}
