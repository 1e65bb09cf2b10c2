"""Courses, assignments, submissions and grades. In each course the agent is a `teacher` or a `student`."""

from ninefold.envs.agents.apps.toolkit import App, only, paged
from ninefold.envs.agents.apps.world import DAY, ME, Record, World
from ninefold.envs.types import STRING, ToolError

APP = App("courses")


@APP.tool("List your courses, with your role in each.")
def mine(world: World) -> Record:
    return {course["id"]: course["role"] for course in world.every("course")}


@APP.tool("Add a student to a course that you teach.", course=STRING, person=STRING)
def enrol(world: World, course: str, person: str) -> Record:
    students, name = _attended(world, course, "teacher")["students"], world.get("person", person.lower())["id"]
    if name in students:
        raise ToolError("enrolled already")
    world.update("course", course, {"students": sorted([*students, name])})
    return {"enrolled": name}


@APP.tool("List a course's assignments.", "cursor", course=STRING, cursor=STRING)
def assignments(world: World, course: str, cursor: str | None = None) -> Record:
    world.get("course", course)
    shown = only("title", "points", "due_day")
    return paged(world.every("assignment"), cursor, lambda each: each["course"] == course, shown)


@APP.tool("List the work handed in for an assignment.", "cursor", assignment=STRING, cursor=STRING)
def submissions(world: World, assignment: str, cursor: str | None = None) -> Record:
    world.get("assignment", assignment)

    def wanted(work: Record) -> bool:
        return work["assignment"] == assignment and _visible(world, work)

    return paged(world.every("submission"), cursor, wanted, only("student", "grade"))


@APP.tool("Show one submission.", id=STRING)
def read(world: World, id: str) -> Record:
    if not _visible(world, work := world.get("submission", id)):
        raise ToolError("permission denied")
    return work


@APP.tool("Hand in your own work, until the end of its due day.", assignment=STRING, text=STRING)
def submit(world: World, assignment: str, text: str) -> Record:
    _attended(world, (given := world.get("assignment", assignment))["course"], "student")
    if world.time // DAY > given["due_day"]:
        raise ToolError("the assignment is closed")
    return only()(world.create("submission", {"assignment": assignment, "student": ME, "text": text, "grade": None}))


@APP.tool("Grade a submission.", id=STRING, points={"type": "integer"})
def grade(world: World, id: str, points: int) -> Record:
    assignment = world.get("assignment", world.get("submission", id)["assignment"])
    _attended(world, assignment["course"], "teacher")
    if not 0 <= points <= assignment["points"]:
        raise ToolError(f"a grade is from 0 to {assignment['points']}")
    world.update("submission", id, {"grade": points})
    return {"id": id}


def _attended(world: World, course: str, role: str) -> Record:
    if (found := world.get("course", course))["role"] != role:
        raise ToolError(f"permission denied: only a {role} can do that")
    return found


def _visible(world: World, work: Record) -> bool:
    course = world.get("course", world.get("assignment", work["assignment"])["course"])
    return bool(course["role"] == "teacher" or work["student"] == ME)
