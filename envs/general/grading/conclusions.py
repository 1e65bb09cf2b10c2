"""Sentences that answer a question in its own words, as "The capital of France is Paris" does."""

import re

from ninefold.envs.general.grading.question import Question

_SENTENCE = re.compile(
    r"(?:(?:so|thus|therefore|hence|overall),? )?(?P<subject>[\w' -]+?) (?:is|are|was|were) "
    r"(?:about |called |named )?(?P<conclusion>[^?]+)",
    re.IGNORECASE,
)
_GENERIC_SUBJECT_WORDS = frozenset(
    "a the of in this that it they its s correct final overall result label class category sentiment statement".split()
)
_UNCOMMITTED = re.compile(r"\b(?:not|no|never|neither|nor|or|if|whether|what|which|who|where|when|is|are)\b|n't", re.I)


def conclusion_of(text: str, question: Question) -> str | None:
    """Return what one plain clause says of its subject, if that subject is the question's."""
    sentence = _SENTENCE.fullmatch(text)
    if sentence is None or _UNCOMMITTED.search(sentence["subject"]):
        return None
    words = set(re.findall(r"\w+", sentence["subject"].casefold())) - _GENERIC_SUBJECT_WORDS
    is_about_question = all(question.has_pattern(rf"\b{re.escape(word)}\b") for word in words)
    return sentence["conclusion"] if is_about_question else None
