"""A story that every department has: marking its compliance course."""

import operator

from ninefold.envs.agents.scenarios.checks import sets, tells
from ninefold.envs.agents.scenarios.script import Script
from ninefold.envs.agents.scenarios.solver import Steps, WorkRequest, answers, page, use

_QUESTIONS = 4


def quiz(script: Script) -> None:
    rng, world, trainer, course = script.rng, script.world, script.person(), script.firm()
    *punctual, late = students = script.crowd(script.batch() + 1)
    key = rng.choices("abc", k=_QUESTIONS)
    script.page(f"Key to {course}", " ".join(key))
    world.receive("course", {"id": course, "role": "teacher", "students": sorted(students)})
    assignment = world.receive("assignment", {"course": course, "title": "Quiz", "points": _QUESTIONS, "due_day": 5})

    def hand_in(student: str) -> tuple[dict[str, object], int]:
        given = [right if rng.random() < 0.7 else rng.choice("abc") for right in key]
        work = {"id": world.new_id("submission"), "assignment": assignment["id"], "student": student}
        return work | {"text": " ".join(given), "grade": None}, sum(map(operator.eq, given, key))

    marks = {world.receive("submission", work)["id"]: points for work, points in map(hand_in, punctual)}
    rule = f'a point for each answer that matches the page "Key to {course}"'
    text = f"Grade the quiz in the course {course}: {rule}. Tell me how many got full marks."
    duties = [sets(id, grade=points) for id, points in marks.items()]
    first = script.ask(trainer, text, [*duties, tells(trainer, [list(marks.values()).count(_QUESTIONS)])])
    work, points = hand_in(late)
    text = f"{late} has now handed in the quiz in the course {course}. Grade it too: {rule}."
    script.ask(trainer, text, [sets(str(work["id"]), grade=points)], first, brings=[("submission", work)])


@answers(r"(Grade|handed in) the quiz in the course (\w+)")
def _mark(request: WorkRequest, verb: str, course: str) -> Steps[None]:
    key = (yield from page(f"Key to {course}"))["text"].split()
    (assignment,) = yield from request.listing("courses_assignments", course=course)
    full = 0
    for work in (yield from request.listing("courses_submissions", assignment=assignment["id"])):
        if work["grade"] is None:
            points = sum(map(operator.eq, (yield from use("courses_read", id=work["id"]))["text"].split(), key))
            yield from use("courses_grade", id=work["id"], points=points)
            full += points == len(key)
    if verb == "Grade":
        yield from request.reply(f"{full} got full marks.")
