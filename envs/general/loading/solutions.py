"""Building a question task: splitting a worked solution into its answer and its steps."""

import functools
import re
from collections.abc import Sequence

from ninefold.envs.general.grading import extraction, prose
from ninefold.envs.general.grading.extraction import extract
from ninefold.envs.general.grading.grader import grade
from ninefold.envs.general.grading.notation import normalize
from ninefold.envs.general.reasoning import Reasoning
from ninefold.envs.types import Task

_CALCULATOR_NOTE = re.compile(r"<<[^<>]*=[^<>]*>>")
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,20}(?:\.[0-9]{1,20})?")
_THINK_TAG = re.compile(r"</?think>")
_WORD = re.compile(r"[^\W_]+")
_LIST_SEPARATOR = re.compile(r"[\s,;]*(?:and|or|&)? ?(?:[\w{}]+ ?=)?")
_STATEMENT_END = re.compile(r"[.!?][\s$]|\n")
_MARKER_WORDS = frozenset(("a", "the", "final", "correct", "answer", "is", "boxed", "option"))


class NoMarkedAnswer(ValueError):
    """A solution that may be a good reply, but does not mark one answer to grade others against."""

    def __init__(self) -> None:
        super().__init__("the answer must be one line, or end in `#### x`, `A: x`, `Answer: x` or `\\boxed{x}`")


def answered_task(key: str, prompt: str, answers: Sequence[str], steps: list[str]) -> Task:
    """Return the task that accepts any of `answers`. The first is the one that demonstrations give."""
    _check_gradable(answers[0])
    data = {"answer": answers[0], "steps": steps}
    if len(answers) > 1:
        data["answers"] = list(answers)
    return Task(Reasoning.name, key, prompt, data)


def answer_and_steps(solution: str) -> tuple[str, list[str]]:
    """Split a solution into its answer and its steps. It is a bare answer, or steps that end in a marked one."""
    reply = _without_thinking(solution)
    answer = extract(reply, marked_only=True)
    if answer is None:
        lines = _filled_lines(reply)
        if len(lines) != 1:
            raise NoMarkedAnswer
        answer = lines[0].strip()
    else:
        boxes = extraction.boxes(reply)
        answer = _closing_answer(boxes) if boxes else _without_reason(answer)
    return answer, _steps(solution, answer)


def steps_if_agreeing(answers: Sequence[str], solution: str, *, trusted: bool) -> list[str]:
    """Return the steps of a solution that stands beside a row's answers, or none if it arrives at another answer.

    A `trusted` solution need not state its answer, but its last sentence must not give another.
    """
    reply = _without_thinking(solution).strip()
    stated = extract(reply, marked_only=True)
    if stated is None and len(reply.split()) == 1 and "=" not in reply:
        stated = reply
    if stated is None and trusted:
        ending = extract("\n".join(_filled_lines(reply))) or ""
        verdicts = [grade(ending, answer) for answer in answers]
        agrees = any(verdict.passed for verdict in verdicts) or all(verdict.unreadable for verdict in verdicts)
    elif stated is None:
        agrees = any(grade(reply, answer).passed for answer in answers)
    else:
        agrees = stated in answers or any(grade(f"Answer: {stated}", answer).passed for answer in answers)
    return _steps(solution, stated or answers[0]) if agrees else []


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
    """Return the answer in the boxes of a solution's last sentence. Several different ones make a list."""
    start = len(boxes) - 1
    while start and (_continues_list(boxes[start]) or not _STATEMENT_END.search(boxes[start].before)):
        start -= 1
    texts = list(dict.fromkeys(box.text for box in boxes[start:]))
    last = boxes[-1].text
    all_boxes = " ".join(f"\\boxed{{{text}}}" for text in texts)
    if len(texts) == 1 or grade(all_boxes, last).passed:
        return last
    if not all(map(_continues_list, boxes[start + 1 :])):
        raise ValueError("its solution ends in several boxes that are no plain list; give the answer in `answer`")
    return ", ".join(texts)


def _continues_list(box: extraction.Box) -> bool:
    """Whether no more than a comma, an "and" or a name separates a box from the one before it."""
    return "." not in box.before and bool(_LIST_SEPARATOR.fullmatch(normalize(box.before)))


def _without_reason(answer: str) -> str:
    """Return the `5 apples` of "5 apples because 2+3=5"."""
    value, reason = prose.split_reason(answer) or (answer, "")
    # After words, a dash or a full stop may be part of a title.
    is_reason = re.match(r"[, (]*because|, since", reason) or re.fullmatch(r"\W*\d[\d.,/]*\W*(?: [a-z]+)?", value)
    return value if is_reason else answer


def _without_thinking(solution: str) -> str:
    """Return what follows the thinking, or the thinking if nothing does."""
    thinking, _, reply = solution.rpartition("</think>")
    return reply if reply.strip() else thinking


def _filled_lines(text: str) -> list[str]:
    """Return the lines that are not blank, without think tags or GSM8K's `<<3*4=12>>` notes."""
    plain = _THINK_TAG.sub("\n", _CALCULATOR_NOTE.sub("", text))
    return [line for line in plain.splitlines() if line.strip()]


def _steps(solution: str, answer: str) -> list[str]:
    """Return the solution's lines, without a last one that only gives the answer."""
    lines = _filled_lines(solution)
    # A bare answer may be set out over a few lines, as in display maths.
    if len(lines) <= 4 and _is_only_the_answer(" ".join(lines), answer):
        return []
    return lines[:-1] if lines and _is_only_the_answer(lines[-1], answer) else lines


def _is_only_the_answer(text: str, answer: str) -> bool:
    before, found, after = text.rpartition(answer)
    words = _WORD.finditer(f"{before} {after}")
    return bool(found) and all(word[0].casefold() in _MARKER_WORDS for word in words)
