"""Finding the one answer in a reply and comparing it with the right one."""

import re
from collections.abc import Iterator

from ninefold.envs.general import symbolic
from ninefold.envs.general.quantities import MATHS, plainer, quantity
from ninefold.envs.types import Task, Verdict

MAX_ANSWER_CHARACTERS = 500
_MOST_RIVALS = 16
_MARKER = re.compile(r"####|^[ \t]*A:|\banswer(?: is\b:?|\**:)", re.IGNORECASE | re.MULTILINE)
_AFTER_MARKER = re.compile(r"(?:[\s*]|\\\[|\$\$|(?i:(?:final )?answer)[ *]*(?=\n))*(.*)")
_BOX = "\\boxed{"
_ARTICLE = re.compile(r"^(?:the|an?) (?=\w\w)")
_CHOICE = re.compile(r"(?:option )?\(?([a-z])(?:[.):]+ ?(.*))?")
_OR_BOX, _OR_FIRST = re.compile(r"\bor[\s$\\(]*$"), re.compile(r"[\s$\\),(]*or\b")


def grade_task(task: Task, reply: str) -> Verdict:
    """Grade a reply to a question task. `answers`, if the task has it, lists every accepted answer."""
    verdicts = [grade(reply, expected) for expected in task.data.get("answers", [task.data["answer"]])]
    return max(verdicts, key=lambda verdict: verdict.score)


def grade(reply: str, expected: str) -> Verdict:
    given = extract(reply)
    if given is None:
        return Verdict(0.0, "no answer found", unreadable=True)
    if len(given) > MAX_ANSWER_CHARACTERS:
        return Verdict(0.0, f"the answer is over {MAX_ANSWER_CHARACTERS} characters")
    same = _same(given, expected)
    if same is None:
        return Verdict(0.0, "comparing the answer timed out")
    if not same:
        return Verdict(0.0, f"answered {given}, expected {expected}")
    return Verdict(0.0, "it gives several answers") if _is_hedged(reply, given, expected) else Verdict(1.0, "correct")


def extract(reply: str, *, marked_only: bool = False) -> str | None:
    """The last box, else what follows the last marker, else the last sentence."""
    if _BOX in reply and (boxed := _box(reply.rpartition(_BOX)[2])) is not None:
        return boxed.strip() or None
    if markers := list(_MARKER.finditer(reply)):
        return _after(markers[-1]) or None
    if marked_only:
        return None
    return re.split(r"\n|(?<=[.!?]) +", reply.strip())[-1] or None


def _after(marker: re.Match[str]) -> str:
    line = _AFTER_MARKER.match(marker.string, marker.end())
    return line[1].strip(" *\r") if line else ""


def _box(rest: str) -> str | None:
    """What a box holds, given the text after its opening brace."""
    depth = 1
    for index, character in enumerate(rest):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return rest[:index]
    return None


def _is_hedged(reply: str, given: str, expected: str) -> bool:
    before, box, rest = reply.rpartition(_BOX)
    if box and (_OR_BOX.search(before[-20:]) or _OR_FIRST.match(rest[len(_box(rest) or "") + 1 :])):
        return True
    rivals = set(_rivals(reply, numeric=bool(quantity(plainer(expected))))) - {given, ""}
    return len(rivals) > _MOST_RIVALS or not all(_same(rival[:MAX_ANSWER_CHARACTERS], expected) for rival in rivals)


def _rivals(reply: str, *, numeric: bool) -> Iterator[str]:
    """What else the reply marks as its answer. `####` also starts a heading, and `A:` a list of choices."""
    yield from ((_box(rest) or "").strip() for rest in reply.split(_BOX)[1:])
    markers = [(marker[0].strip(" \t*:").casefold(), marker) for marker in _MARKER.finditer(reply)]
    if len(markers) + (_BOX in reply) < 2:
        return
    for kind, marker in markers[-4 * _MOST_RIVALS :]:
        # After `####`, "1. Add them" is a heading, and not a number with a sentence after it.
        ends = _MARKER.pattern if kind == "####" else rf"\. |{_MARKER.pattern}"
        text = re.split(f"(?i){ends}", _after(marker)[:MAX_ANSWER_CHARACTERS])[0]
        like_the_last, number = kind == markers[-1][0] and _BOX not in reply, quantity(plainer(text))
        if number and number.bare and ". " not in text:
            if kind != "a" or like_the_last:
                yield text
        elif like_the_last and not numeric and kind != "####" and len(text.split()) <= 3:
            yield text


def _same(given: str, expected: str) -> bool | None:
    if given == expected:
        return True
    own, wanted = (_ARTICLE.sub("", plainer(text)) for text in (given, expected))
    if own.replace(", ", ",") == wanted.replace(", ", ",") and not re.search(r"\d, \d{3}", own + wanted):
        return bool(wanted)
    if choice := re.fullmatch(r"\(([A-Z])\) (.+)|([A-Z])", expected):
        letter, text, picked = (choice[1] or choice[3]).lower(), choice[2], _CHOICE.fullmatch(own)
        if picked and picked[1] == letter and not re.search(r"\bor\b", picked[2] or ""):
            return not (text and picked[2]) or _same(picked[2], text)
        return bool(text) and _same(given, text)
    if (right := quantity(wanted)) and right.bare and (number := quantity(own)):
        return number.equals(right)
    if re.search(r"\bor\b", own) and not re.search(r"\bor\b", wanted):
        return False
    return symbolic.equal(given.rstrip("."), expected.rstrip(".")) if MATHS.search(own + wanted) else False
