"""The answer grader: it finds the one answer in a reply and compares it with the reference.

`docs/grading.md` has the rules, with examples.
"""

import re

from ninefold.data.pictures.text import without_pictures
from ninefold.envs.general.grading import extraction, prose, symbolic
from ninefold.envs.general.grading.extraction import extract, without_thinking
from ninefold.envs.general.grading.notation import TEXT_COMMAND, compact, normalize, strip_quotes
from ninefold.envs.general.grading.question import Question
from ninefold.envs.general.grading.references.base import Reference
from ninefold.envs.general.grading.references.choices import parse_choice
from ninefold.envs.general.grading.references.collection import Collection
from ninefold.envs.general.grading.references.literals import Text
from ninefold.envs.general.grading.references.numeric import Number
from ninefold.envs.general.grading.references.parsing import parse_reference
from ninefold.envs.types import Task, Verdict

_MAX_ANSWER_CHARACTERS = 500
_MAX_OTHER_ANSWERS = 16
_MAX_NEIGHBOURS = 4
_MIN_RESTATED_WORDS = 4
_CORRECT = Verdict(1.0, "correct")
_NO_ANSWER = Verdict(0.0, "no answer found", unreadable=True)
SEVERAL_ANSWERS = Verdict(0.0, "it gives several answers")


def grade_task(task: Task, reply: str) -> Verdict:
    """Grade a reply to a question task. `answers`, if the task has it, lists every accepted answer."""
    accepted = task.data.get("answers") or [task.data["answer"]]
    question = without_pictures(task.full_prompt, "")
    verdicts = [grade(reply, expected, question) for expected in accepted]
    return max(verdicts, key=lambda verdict: (verdict.score, not verdict.unreadable))


def grade(reply: str, expected: str, question: str = "") -> Verdict:
    """Score a reply 1 or 0. It scores 1 if its answer matches `expected`, and it offers no other answer besides.

    The question supplies the options, any order or form that is asked for, and what counts as a copy.
    """
    reply = without_thinking(reply)
    marked = extract(reply, marked_only=True)
    given = marked or extract(reply)
    if given is None:
        return _NO_ANSWER
    if len(given) > _MAX_ANSWER_CHARACTERS:
        return Verdict(0.0, f"the answer is over {_MAX_ANSWER_CHARACTERS} characters", unreadable=not marked)

    context = Question.with_answers(question, given, expected)
    reference = parse_choice(normalize(expected), context) or parse_reference(normalize(expected), context)
    answer = normalize(given)
    is_marked = bool(marked)
    try:
        if given == expected or _is_right(reply, answer, reference, is_marked=is_marked):
            return SEVERAL_ANSWERS if _is_hedged(reply, given, reference, is_marked=is_marked) else _CORRECT
        if not is_marked and (_restates_question(answer, reference) or not reference.is_stated_in(answer)):
            return _NO_ANSWER
    except symbolic.TimedOut:
        return Verdict(0.0, "comparing the answer timed out")
    return Verdict(0.0, f"answered {given}, expected {expected}")


def grade_verbatim(reply: str, expected: str) -> Verdict:
    """Score a reply to a puzzle in which order, case and layout are the answer. It may take several lines."""
    reply = without_thinking(reply)
    reference = _strip_markup(expected)
    given = extract_verbatim(reply)
    if not given:
        return _CORRECT if _strip_markup(reply) == reference else _NO_ANSWER
    earlier = [_strip_markup(block) for block in extraction.extract_blocks(reply)[:-1]]
    if any(block != given and _has_layout_of(block, given) for block in earlier):
        return SEVERAL_ANSWERS
    return _CORRECT if given == reference else Verdict(0.0, "wrong")


def extract_verbatim(reply: str) -> str | None:
    """Return the last marked answer with all its lines, less any bold, quotes or code fence round it."""
    blocks = extraction.extract_blocks(without_thinking(reply))
    return _strip_markup("".join(blocks[-1:])) or None


def _is_right(reply: str, given: str, reference: Reference, *, is_marked: bool) -> bool:
    """Whether the answer is right, as it stands, together with earlier boxes, or without the reason after it."""
    if not given or _restates_question(given, reference):
        return False
    if reference.accepts(given) or reference.matches_conclusion(given):
        return True
    if _is_spread_over_boxes(reply, reference):
        return True
    explained = prose.split_reason(given) if is_marked else None
    if explained is None:
        return False
    answer, reason = explained
    if not reference.is_bare(answer) and reference.question.contains(answer):
        return False  # It is the question's first sentence, and the "reason" is the rest of it.
    return reference.accepts(strip_quotes(answer)) and not reference.is_contradicted_by(reason)


def _restates_question(given: str, reference: Reference) -> bool:
    """Whether the answer is a sentence of the question, whose number could be right by chance."""
    is_sentence = len(re.findall(r"[A-Za-z]{2,}", given)) >= _MIN_RESTATED_WORDS and not reference.is_bare(given)
    return is_sentence and compact(given) != compact(reference.text) and reference.question.contains(given)


def _is_spread_over_boxes(reply: str, reference: Reference) -> bool:
    """Whether there is a box for each part of a list, or one for an exact value and then one for its rounding."""
    parts = [box.text for box in extraction.boxes(reply)]
    if len(parts) < 2 or max(map(len, parts)) > _MAX_ANSWER_CHARACTERS:
        return False
    if not isinstance(reference, Collection):
        return reference.accepts(normalize(parts[-2])) and reference.is_consistent_with(normalize(parts[-1]))
    if len(parts) > len(reference.items):
        parts = list(dict.fromkeys(parts))
    return len(parts) <= len(reference.items) and reference.accepts(", ".join(map(normalize, parts)))


def _is_hedged(reply: str, given: str, reference: Reference, *, is_marked: bool) -> bool:
    """Whether the reply offers another answer besides the right one, even as a mistake that it then corrects."""
    neighbours = _neighbours(reply, is_marked=is_marked)
    if reference.is_listed_among(neighbours):
        return True
    if is_marked and any(prose.is_retraction(text) and reference.is_contradicted_by(text) for text in neighbours):
        return True
    others = _marked_answers(reply, reference) - {given, ""}
    if len(others) > _MAX_OTHER_ANSWERS:
        return True
    return not all(reference.is_consistent_with(normalize(other[:_MAX_ANSWER_CHARACTERS])) for other in sorted(others))


def _neighbours(reply: str, *, is_marked: bool) -> list[str]:
    """Return the sentences that could continue a list of candidates, nearest to the answer first."""
    if not is_marked:
        nearby = extraction.sentences(reply)[-2::-1]
    elif extraction.boxes(reply) or extraction.tagged_answers(reply):
        nearby = []
    else:
        nearby = extraction.markers(reply)[-1].later_lines
    lines = (re.sub(r"^[-*] ", "", line[:_MAX_ANSWER_CHARACTERS]) for line in nearby[:_MAX_NEIGHBOURS])
    return [normalize(line) for line in lines]


def _marked_answers(reply: str, reference: Reference) -> set[str]:
    """Return everything that the reply marks as an answer."""
    boxes = extraction.boxes(reply)
    marked = {box.text for box in boxes}
    marked |= {text for text in extraction.tagged_answers(reply) if not extraction.boxes(text)}
    if boxes:
        marked.add(boxes[-1].with_alternatives())
    markers = extraction.markers(reply)
    # With no box or tag, the last marker gave the answer that is being graded.
    final_marker = None if marked or not markers else markers.pop().name
    for marker in markers:
        statement = marker.statement[:_MAX_ANSWER_CHARACTERS]
        # After `####`, "1. Add them" is a heading, and not a number with a sentence after it.
        if marker.name != "####":
            statement = statement.partition(". ")[0]
        is_answer = _is_answer_marker(marker.name, final_marker, reference) and reference.is_bare(normalize(statement))
        if is_answer and not marker.is_intermediate and not extraction.boxes(statement):
            marked.add(statement)
    return marked


def _is_answer_marker(marker: str, final_marker: str | None, reference: Reference) -> bool:
    """Whether an earlier marker gives an answer. `A:` can list options, and "the answer is clear" gives none."""
    if marker == "a":
        return final_marker == "a"
    if marker == "####":
        return isinstance(reference, Number)
    return not isinstance(reference, Text) or marker in ("answer", final_marker)


def _strip_markup(answer: str) -> str:
    """Return an answer without bold, a code fence, `\\text`, quotes, a closing full stop or spaces at line ends."""
    answer = answer.strip().removeprefix("**").strip().removeprefix("**")
    answer = re.sub(r"(?<=\w)\.?(?:\*\*)?\.?$|^```\w*\n|\n```$", "", answer).removesuffix("**").strip()
    command = TEXT_COMMAND.fullmatch(answer)
    enclosed = re.fullmatch(r"""(["`$])([^"`$]+)\1\.?""", answer)
    if command:
        answer = command[1]
    elif enclosed:
        answer = enclosed[2]
    return "\n".join(line.rstrip() for line in answer.strip().splitlines())


def _has_layout_of(block: str, answer: str) -> bool:
    """Whether a block starts with something shaped like the answer, and not with a remark."""
    start = _strip_markup("\n".join(block.splitlines()[: answer.count("\n") + 1]))
    return start != answer and len(start.split()) == len(answer.split())
