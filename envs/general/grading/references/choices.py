"""Multiple-choice questions: an answer picks one option, by its letter, its text or both."""

import re
import string

from ninefold.envs.general.grading import prose
from ninefold.envs.general.grading.notation import normalize, strip_quotes
from ninefold.envs.general.grading.question import Question
from ninefold.envs.general.grading.references.base import Reference
from ninefold.envs.general.grading.references.parsing import parse_reference

_REFERENCE = re.compile(r"\((?P<letter>[A-Za-z])\)(?: (?P<text>.+))?|(?P<bare>[A-Za-z])")
_OPTION_ON_A_LINE = re.compile(r"^[ \t]*\(?([A-Za-z])[).:]", re.MULTILINE)
_OPTION_IN_A_LINE = re.compile(r"(?<![\w(])\(?([A-Za-z]) ?(?:\)|[.:](?= ))")
_LETTER_FIRST = re.compile(r"(?:(?i:option|choice|letter) )?[(\[]?([A-Za-z])(?:$|[.):\],]+ ?| - | (?=\(|\w\w))(.*)")
_LETTER_LAST = re.compile(r"(.+) \((?:(?i:option|choice) )?([A-Z])\)")
_NAMED_LETTER = re.compile(r"\b(?:[B-HJ]|A(?! [a-z]{3})(?! \w+ is)|(?<=\()[a-jI](?=\)))\b")
_HEDGE_WORDS = re.compile(r"\b(?:or|not|maybe|either|neither|except|wrong|incorrect)\b|n't\b", re.IGNORECASE)
_USUAL_LETTERS = "ABCDE"


class Choice(Reference):
    """The right option of a multiple-choice question."""

    def __init__(self, text: str, question: Question, letter: str, options: dict[str, str]) -> None:
        super().__init__(text, question)
        self.letter = letter
        self.options = {label: parse_reference(option, question) for label, option in options.items() if option}
        self.letters = set(options) if len(options) > 1 else set(string.ascii_uppercase)

    def matches(self, text: str) -> bool:
        return self._pick(text) == self.letter

    def is_stated_in(self, text: str) -> bool:
        return self._pick(text) is not None or prose.is_short_answer(text, "")

    def is_bare(self, text: str) -> bool:
        return self._pick_directly(text) is not None

    def is_listed_among(self, neighbours: list[str]) -> bool:
        return any(self._pick_directly(text, loosely=False) not in (None, self.letter) for text in neighbours[:1])

    def is_contradicted_by(self, reason: str) -> bool:
        return self._names_another(reason, self.letter)

    def _pick(self, text: str) -> str | None:
        """Return the letter of the one option that text picks, as "C", "cod" and "The best option is (C)" do."""
        picked = self._pick_directly(text)
        if picked or _HEDGE_WORDS.search(text):
            return picked
        verdict = re.fullmatch(r"(.+) is (?:the )?(?:correct|right|best)(?: \w+)?", text)
        conclusion = verdict[1] if verdict else prose.without_lead_in(text)
        picked = self._pick_directly(conclusion) if _NAMED_LETTER.search(conclusion) else None
        if picked and not self._names_another(text.replace(conclusion, ""), picked):
            return picked
        return None

    def _pick_directly(self, text: str, *, loosely: bool = True) -> str | None:
        """Return the letter of the option that text is, by its letter, its text or both, with no sentence round it."""
        first = _LETTER_FIRST.fullmatch(text)
        if first and self._describes(first[1].upper(), first[2], loosely=loosely and text[1:2] != " "):
            return first[1].upper()
        last = _LETTER_LAST.fullmatch(text)
        if last and last[2] in self.options and self.options[last[2]].accepts(last[1]):
            return last[2]
        # Options can be equal in value, as 1/2 and 2/4 are. Then only the very text tells them apart.
        picked = [letter for letter, option in self.options.items() if option.text == text]
        picked = picked or [letter for letter, option in self.options.items() if option.accepts(text)]
        if self.letter in picked and len({self.options[letter].text for letter in picked}) == 1:
            return self.letter
        return picked[0] if len(picked) == 1 else None

    def _describes(self, letter: str, text: str, *, loosely: bool) -> bool:
        """Whether the text after a letter is that option's. `loosely` lets it add words of its own."""
        if letter not in self.letters:
            return False
        text = strip_quotes(re.sub(r"^\(([^()]*)\)$", r"\1", text))
        option = self.options.get(letter)
        if not text or (option and option.accepts(text)):
            return True
        if option and not (loosely and _mentions(text, option.text)):
            return False
        rest = text.replace(option.text, "") if option else text
        return loosely and not _HEDGE_WORDS.search(rest) and not self._names_another(rest, letter)

    def _names_another(self, text: str, letter: str) -> bool:
        """Whether text mentions any option but `letter`'s."""
        named_letters = {named.upper() for named in _NAMED_LETTER.findall(text)}
        if named_letters & (self.letters - {letter}):
            return True
        if re.fullmatch(r"(?:\W*\b[a-j]\b)+\W*", text):
            return True
        return any(_mentions(text, option.text) for label, option in self.options.items() if label != letter)


def parse_choice(text: str, question: Question) -> Choice | None:
    """Return the reference as a choice, if it is a letter of the question's options or the text of one."""
    match = _REFERENCE.fullmatch(text)
    if not match:
        options = _find_options(question.text, _OPTION_ON_A_LINE)
        letters = [letter for letter, option in options.items() if option == text]
        return Choice(text, question, letters[0], options) if len(letters) == 1 else None
    written = match["letter"] or match["bare"]
    letter = written.upper()
    options = _find_options(question.text, _OPTION_ON_A_LINE) or _find_options(question.text, _OPTION_IN_A_LINE)
    if letter not in options:
        options = {}
        is_variable = match["bare"] and (written not in _USUAL_LETTERS or written.lower() in question.variables)
        if is_variable or written.islower():
            return None
    if match["text"]:
        options[letter] = match["text"]
    return Choice(text, question, letter, options)


def _find_options(question: str, label: re.Pattern[str]) -> dict[str, str]:
    """Return the normalised text of each option in the question's last run of labels A, B, C and so on."""
    runs: list[list[re.Match[str]]] = []
    for match in label.finditer(question):
        if match[1] in "Aa":
            runs.append([match])
        elif runs and ord(match[1]) == ord(runs[-1][-1][1]) + 1:
            runs[-1].append(match)
    run = next((run for run in reversed(runs) if len(run) > 1), [])
    if not run:
        return {}
    ends = [match.start() for match in run[1:]] + [len(question)]
    texts = [question[match.end() : end].strip().partition("\n")[0] for match, end in zip(run, ends, strict=True)]
    return {match[1].upper(): normalize(text.rstrip(" ,;")) for match, text in zip(run, texts, strict=True)}


def _mentions(text: str, option: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(option)}(?!\w)", text, re.IGNORECASE))
