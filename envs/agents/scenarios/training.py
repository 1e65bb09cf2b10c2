"""A story that every department has: grading the quiz of its compliance course."""

from ninefold.envs.agents.apps.world import Record
from ninefold.envs.agents.scenarios.checks import sets, tells
from ninefold.envs.agents.scenarios.script import ScenarioBuilder
from ninefold.envs.agents.scenarios.solver import ToolCalls, WorkRequest, call_tool, handles, read_page

_QUESTIONS = 4


def quiz(script: ScenarioBuilder) -> None:
    """Add a story: a quiz is graded against its answer key, and so is one submission that comes late."""
    rng = script.rng
    world = script.world
    trainer = script.new_person()
    course = script.new_firm()
    students = script.bystanders(script.draw_bulk_size() + 1)
    *punctual_students, late_student = students
    key = rng.choices("abc", k=_QUESTIONS)
    script.add_page(f"Key to {course}", " ".join(key))
    world.receive("course", {"id": course, "role": "teacher", "students": sorted(students)})
    assignment = world.receive("assignment", {"course": course, "title": "Quiz", "points": _QUESTIONS, "due_day": 5})

    def draw_submission(student: str) -> tuple[Record, int]:
        """Return a student's submission, and the points that it deserves."""
        answers = [right if rng.random() < 0.7 else rng.choice("abc") for right in key]
        submission = {
            "id": world.new_id("submission"),
            "assignment": assignment["id"],
            "student": student,
            "text": " ".join(answers),
            "grade": None,
        }
        return submission, _points(answers, key)

    requirements = []
    full_marks = 0
    for student in punctual_students:
        submission, points = draw_submission(student)
        world.receive("submission", submission)
        requirements.append(sets(submission["id"], grade=points))
        if points == _QUESTIONS:
            full_marks += 1
    rule = f'a point for each answer that matches the page "Key to {course}"'
    text = f"Grade the quiz in the course {course}: {rule}. Tell me how many got full marks."
    first = script.add_request(trainer, text, [*requirements, tells(trainer, [full_marks])])

    late, points = draw_submission(late_student)
    text = f"{late_student} has now handed in the quiz in the course {course}. Grade it too: {rule}."
    script.add_request(trainer, text, [sets(late["id"], grade=points)], first, brings=[("submission", late)])


@handles(r"(Grade|handed in) the quiz in the course (\w+)")
def _grade(request: WorkRequest, verb: str, course: str) -> ToolCalls[None]:
    key_page = yield from read_page(f"Key to {course}")
    key = key_page["text"].split()
    (assignment,) = yield from request.list_items("courses_assignments", course=course)
    submissions = yield from request.list_items("courses_submissions", assignment=assignment["id"])
    full_marks = 0
    for listed in submissions:
        if listed["grade"] is not None:
            continue
        submission = yield from call_tool("courses_read", id=listed["id"])
        points = _points(submission["text"].split(), key)
        yield from call_tool("courses_grade", id=listed["id"], points=points)
        if points == len(key):
            full_marks += 1
    if verb == "Grade":
        yield from request.reply(f"{full_marks} got full marks.")


def _points(answers: list[str], key: list[str]) -> int:
    return sum(answer == right for answer, right in zip(answers, key, strict=True))
