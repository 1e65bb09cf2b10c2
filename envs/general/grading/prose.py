"""Telling words from maths, and an answer from the sentence round it."""

import itertools
import re
import unicodedata

from ninefold.envs.general.grading.units import FUNCTIONS, SMALL_WORDS

_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]+")
_SHORT_WORDS = SMALL_WORDS - {"a"} | set("get see can not one two sum way all yes let but how who why you our".split())
_NAME = re.compile(r"(?:\\?[A-Za-z]+|[^\W\d])(?:_\{?\w+\}?)?'*(?:\([\w, -]+\))?")
_CERTAINLY_MATHS = re.compile(r"\\[A-Za-z]|[\^=]|_[{\d]")
_PERHAPS_MATHS = re.compile(r"[\w)] ?[-+*/<>] ?[-=\w(]|\d ?[A-Za-z]|^-[A-Za-z(]|[\w)]\(|\d!|\|.+\||\b[a-z]_[a-z]\b")
_IDENTIFIER = re.compile(r"(?<![\\A-Za-z])[A-Z][A-Za-z]*\d|(?<![\\\w])[a-z]\d|^\d+(?:-\d+)+$|^\d+(?:\.\d+){2,}$|^0x")
_CLAUSE = re.compile(r"\b(?:is|are|was|were|am|be|i|we|it|this|seems?|think|has|have|do|does|not|\w+n't)\b", re.I)
_SHORT_ANSWER_WORDS = 3
_REASON = re.compile(
    r",? \(?(?:because|since)\b|, as\b| (?:-|—) (?=\w{2})"
    r"|(?<=[^A-Z][.!])(?<!\bSt\.) (?=\w)|(?<=^[A-Z]\.) "  # The next sentence.
)
_AFTER_YES_OR_NO = re.compile(r"(yes|no|true|false)[,;:] (.*)", re.IGNORECASE)
_RETRACTION_WORDS = re.compile(
    r"\b(?:or|maybe|perhaps|possibly|wait|actually|alternatively|could|might|also|instead|unless|rather|correction"
    r"|wrong|incorrect|sorry|however|but|yes|no(?=\W*(?:,|$))|true|false)\b",
    re.IGNORECASE,
)
_CONDITION = re.compile(r"\b(?:if|otherwise|depending|between)\b", re.IGNORECASE)


def is_maths(text: str) -> bool:
    """Whether normalised text is algebra. Words, codes such as `C6H12O6` and spans such as `1914-1918` are not."""
    if _IDENTIFIER.search(text):
        return False
    if _CERTAINLY_MATHS.search(text):
        return True
    words = [word for word in _WORD.findall(text) if word not in FUNCTIONS]
    has_words = any(len(word) > 3 or word in _SHORT_WORDS for word in words)
    is_hyphenated = re.search(r"[A-Za-z]-[A-Za-z]{3}|[A-Za-z]{3}-\w|[A-Z]-\d", text)
    return bool(_PERHAPS_MATHS.search(text)) and not has_words and not is_hyphenated


def is_identifier(text: str) -> bool:
    """Whether text is a code, a formula, a span or a version, such as `C6H12O6`, `1914-1918` or `1.2.3`."""
    return bool(_IDENTIFIER.search(text))


def is_name(text: str) -> bool:
    """Whether text only names a value, as `x`, `a_1`, `f(2)` and `area` do."""
    return bool(_NAME.fullmatch(text)) and FUNCTIONS.isdisjoint(re.findall(r"[a-z]+", text)[:1])


def is_short_answer(text: str, expected: str) -> bool:
    """Whether text is a few words like the expected ones, and not a sentence."""
    limit = max(_SHORT_ANSWER_WORDS, len(expected.split()) + 1)
    is_clause = len(text.split()) > 1 and _CLAUSE.search(text) and not _CLAUSE.search(expected)
    is_short = any(map(str.isalnum, text)) and len(text.split()) <= limit
    return is_short and not is_clause and not text.endswith((":", "?"))


def expressions(text: str) -> list[str]:
    """Return the stretches of a normalised sentence that are not words."""
    runs = itertools.groupby(text.split(), key=_is_word)
    return [" ".join(tokens).strip(".,:?") for is_words, tokens in runs if not is_words]


def without_lead_in(text: str) -> str:
    """Return what follows "The roots are" or "So"."""
    rest = re.split(r"\b(?:is|are|equals|be)\b:? |: ", text)[-1]
    return re.sub(r"(?i)^(?:so|thus|therefore|hence|we (?:get|have|find)),? ", "", rest)


def split_reason(text: str) -> tuple[str, str] | None:
    """Split "Paris, because..." or "42. That was quick" into the answer and its reason, unless the reason hedges."""
    yes_or_no = _AFTER_YES_OR_NO.fullmatch(text)
    reason_start = _REASON.search(text)
    if yes_or_no:
        answer, reason = yes_or_no.groups()
    elif reason_start:
        answer = text[: reason_start.start()]
        reason = text[reason_start.start() :]
    else:
        return None
    opening = re.split(r"[.!] ", reason)[0]
    is_sentence = len(re.findall(r"[A-Za-z]{2,}", opening)) >= 3 or re.search(r"because|since", opening)
    if _RETRACTION_WORDS.search(reason) or not (is_sentence or _CLAUSE.search(opening)):
        return None
    return answer, reason.strip()


def without_working(text: str) -> str:
    """Return the 18 of "18 (9 eggs at $2 each)", where the aside relates numbers in words and does not hedge."""
    match = re.fullmatch(r"(.+) \(([^()]+)\)", text)
    if not match:
        return text
    answer, aside = match.groups()
    if is_maths(aside) or _RETRACTION_WORDS.search(aside) or _CONDITION.search(aside):
        return text
    between_numbers = re.split(r"\d+", aside)[1:-1]
    is_working = any(re.search(r"\b(?!and\b|to\b)[a-z]{2}", words) for words in between_numbers)
    return answer if is_working else text


def is_retraction(sentence: str) -> bool:
    """Whether a sentence starts by taking back the one before it."""
    return bool(_RETRACTION_WORDS.match(sentence))


def fold_words(text: str) -> str:
    """Return words without case, accents, a leading article or punctuation that carries no meaning."""
    text = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold()))
    text = re.sub(r"""(?<=[^\W\d])[.!]|['"]""", "", text.replace(" & ", " and "))
    text = re.sub(r"(?<=[^\W\d])[-_,:](?= ?\w)|(?<=\w\w)-(?=[^\W\d])", " ", text)
    text = re.sub(r"^(?:the|an?) +(?=\w\w)", "", text.strip())
    return re.sub(r"(?<=\W) | (?=\W)", "", " ".join(text.split()))


def _is_word(token: str) -> bool:
    word = token.strip(".,:?!").replace("'", "")
    return word.isalpha() and word not in FUNCTIONS and (len(word) > 3 or word.lower() in _SHORT_WORDS)
