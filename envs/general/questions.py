"""A question task, from a question, its answer and the working that leads to it."""

import functools
import re
from collections.abc import Sequence

from ninefold.data.keys import key_of
from ninefold.envs.general.answers import extract, grade
from ninefold.envs.general.grading import extraction, prose
from ninefold.envs.general.grading.notation import tidy
from ninefold.envs.general.reasoning import Reasoning
from ninefold.envs.types import Task

_CALCULATOR_NOTE = re.compile(r"<<[^<>]*=[^<>]*>>")
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,20}(?:\.[0-9]{1,20})?")
_THINK_TAG = re.compile(r"</?think>")
_WORD = re.compile(r"[^\W_]+")
_LIST_LINK = re.compile(r"[\s,;]*(?:and|or|&)? ?(?:[\w{}]+ ?=)?")
_STATEMENT_END = re.compile(r"[.!?][\s$]|\n")
_MARKER_WORDS = frozenset(("a", "the", "final", "correct", "answer", "is", "boxed", "option"))


class Unmarked(ValueError):
    """A text that may be a good reply, but has no one answer to compare others with."""

    def __init__(self) -> None:
        super().__init__("the answer must be one line, or end in `#### x`, `A: x`, `Answer: x` or `\\boxed{x}`")


def question_task(question: str, solution: str) -> Task:
    """The task of a question whose `solution` is a bare answer, or worked steps that end in a marked one."""
    answer, steps = answer_and_steps(solution)
    return answered_task(key_of(question), question, [answer], steps)


def answered_task(key: str, prompt: str, answers: Sequence[str], steps: list[str]) -> Task:
    """The task that accepts any of `answers`. The first is the one that demonstrations give."""
    _check_gradable(answers[0])
    data = {"answer": answers[0], "steps": steps}
    if len(answers) > 1:
        data["answers"] = list(answers)
    return Task(Reasoning.name, key, prompt, data)


def answer_and_steps(solution: str) -> tuple[str, list[str]]:
    """The answer that a solution gives, and its working."""
    reply = _reply(solution)
    answer = extract(reply, marked_only=True)
    if answer is None:
        lines = _lines(reply)
        if len(lines) != 1:
            raise Unmarked
        answer = lines[0].strip()
    elif boxes := extraction.boxes(reply):
        answer = _closing_answer(boxes)
    else:
        answer = _without_reason(answer)
    return answer, _working(solution, answer)


def steps_towards(answers: Sequence[str], solution: str, *, trusted: bool) -> list[str]:
    """The working of a solution that stands beside a row's answers, or none if it arrives at another.

    A `trusted` solution need not state its answer, but its last sentence must not give another.
    """
    reply = _reply(solution).strip()
    stated = extract(reply, marked_only=True)
    if stated is None and len(reply.split()) == 1 and "=" not in reply:
        stated = reply
    if stated is None and trusted:
        ending = extract("\n".join(_lines(reply))) or ""
        verdicts = [grade(ending, answer) for answer in answers]
        agrees = any(verdict.passed for verdict in verdicts) or all(verdict.unreadable for verdict in verdicts)
    elif stated is None:
        agrees = any(grade(reply, answer).passed for answer in answers)
    else:
        agrees = stated in answers or any(grade(f"Answer: {stated}", answer).passed for answer in answers)
    return _working(solution, stated or answers[0]) if agrees else []


@functools.lru_cache(maxsize=4096)
def _check_gradable(answer: str) -> None:
    """Refuse an answer that would not earn the reward itself."""
    # Grading is most of the time that a large file takes, and a plain number always passes.
    if _PLAIN_NUMBER.fullmatch(answer):
        return
    verdict = grade(f"Answer: {answer}", answer)
    if not verdict.passed:
        raise ValueError(f"its answer cannot be graded: {verdict.reason[:100]!r}")


def _closing_answer(boxes: list[extraction.Box]) -> str:
    """The answer in the boxes of a solution's closing statement. Several different ones make a list."""
    start = len(boxes) - 1
    while start and (_continues_list(boxes[start]) or not _STATEMENT_END.search(boxes[start].before)):
        start -= 1
    texts = list(dict.fromkeys(box.text for box in boxes[start:]))
    last = boxes[-1].text
    if len(texts) == 1 or grade(" ".join(f"\\boxed{{{text}}}" for text in texts), last).passed:
        return last
    if not all(map(_continues_list, boxes[start + 1 :])):
        raise ValueError("its solution ends in several boxes that are no plain list; give the answer in `answer`")
    return ", ".join(texts)


def _continues_list(box: extraction.Box) -> bool:
    """Whether no more than a comma, an "and" or a name parts a box from the one before it."""
    return "." not in box.before and bool(_LIST_LINK.fullmatch(tidy(box.before)))


def _without_reason(answer: str) -> str:
    """The `5 apples` of "5 apples because 2+3=5"."""
    value, reason = prose.split_reason(answer) or (answer, "")
    # After words, a dash or a full stop may be part of a title.
    is_reason = re.match(r"[, (]*because|, since", reason) or re.fullmatch(r"\W*\d[\d.,/]*\W*(?: [a-z]+)?", value)
    return value if is_reason else answer


def _reply(solution: str) -> str:
    """What follows the thinking, or the thinking if nothing does."""
    thinking, _, reply = solution.rpartition("</think>")
    return reply if reply.strip() else thinking


def _lines(text: str) -> list[str]:
    plain = _THINK_TAG.sub("\n", _CALCULATOR_NOTE.sub("", text))
    return [line for line in plain.splitlines() if line.strip()]


def _working(solution: str, answer: str) -> list[str]:
    """The solution's lines, without a last one that only gives the answer."""
    lines = _lines(solution)
    # A bare answer may be set out over a few lines, as in display maths.
    if len(lines) <= 4 and _only_gives(" ".join(lines), answer):
        return []
    return lines[:-1] if lines and _only_gives(lines[-1], answer) else lines


def _only_gives(text: str, answer: str) -> bool:
    before, found, after = text.rpartition(answer)
    words = _WORD.finditer(f"{before} {after}")
    return bool(found) and all(word[0].casefold() in _MARKER_WORDS for word in words)
