"""Stories in human resources. Each is followed by the solver's handlers for its requests."""

from ninefold.envs.agents.relay import TOPICS
from ninefold.envs.agents.scenarios.checks import creates, sets, tells
from ninefold.envs.agents.scenarios.script import ScenarioBuilder
from ninefold.envs.agents.scenarios.solver import ToolCalls, WorkRequest, call_tool, find_row, handles


def set_up(script: ScenarioBuilder) -> None:
    """Add the staff database, with a few people in it."""
    script.add_database("staff", name="text", team=list(TOPICS), leave="integer")
    for name in script.bystanders(3):
        _add_employee(script, name, script.rng.randint(0, 25))


def errand(script: ScenarioBuilder) -> str:
    """Add the level 1 request, to put one person in the staff database. Returns its text."""
    name = script.new_person()
    team = script.rng.choice(TOPICS)
    days = script.rng.randint(15, 30)
    text = f"Add {name} to the staff database, with team {team} and leave {days}."
    hired = creates("row", {"database": "staff", "name": name, "team": team, "leave": days})
    return script.add_prompt_request(text, [hired])


@handles(r"Add (\w+) to the staff database, with team (\w+) and leave (\d+)")
def _insert_employee(request: WorkRequest, name: str, team: str, days: str) -> ToolCalls[None]:
    yield from call_tool("wiki_insert", database="staff", values={"name": name, "team": team, "leave": int(days)})


def leave(script: ScenarioBuilder) -> None:
    """Add a story: one person asks for leave three times, and each answer depends on what the last has left."""
    name = script.new_person()
    left = script.rng.randint(6, 20)
    id = _add_employee(script, name, left)
    event = None
    for _ in range(3):
        days = script.rng.randint(1, 9)
        text = (
            f"I would like {days} days off. If the staff database shows that much leave, take it off and tell me "
            '"approved" with what remains. If not, tell me "declined" with what I have.'
        )
        if days <= left:
            left -= days
            requirements = [sets(id, leave=left), tells(name, ["approved", left], never=["declined"])]
        else:
            requirements = [tells(name, ["declined", left], never=["approved"])]
        event = script.add_request(name, text, requirements, event)


@handles(r"I would like (\d+) days off")
def _decide_leave(request: WorkRequest, days: str) -> ToolCalls[None]:
    person = yield from find_row("staff", name=request.sender)
    left = person["leave"] - int(days)
    if left < 0:
        yield from request.reply(f"Declined: you have {person['leave']}.")
    else:
        yield from call_tool("wiki_update", id=person["id"], values={"leave": left})
        yield from request.reply(f"Approved: {left} remain.")


def onboarding(script: ScenarioBuilder) -> None:
    """Add a story: a newcomer is enrolled in a course, asked for their team, and then put in the staff database."""
    manager = script.new_person()
    name = script.new_person()
    team = script.rng.choice(TOPICS)
    course = f"induction_{name}"
    students = script.bystanders(2)
    script.world.receive("course", {"id": course, "role": "teacher", "students": sorted(students)})
    text = f"{name} starts today. Enrol them in the course {course}, and ask them which team they are joining."
    enrolled = sets(course, students=sorted([*students, name]))
    first = script.add_request(manager, text, [enrolled, tells(name, ["team"])])
    days = script.rng.randint(15, 30)
    text = f"Thank you. Add {name} to the staff database, with team {team} and leave {days}."
    hired = creates("row", {"database": "staff", "name": name, "team": team, "leave": days})
    script.add_request(name, text, [hired], first, is_reply=True)


@handles(r"(\w+) starts today\. Enrol them in the course (\w+)")
def _enrol(request: WorkRequest, name: str, course: str) -> ToolCalls[None]:
    yield from call_tool("courses_enrol", course=course, person=name)
    yield from call_tool("chat_post", place=name, text="Welcome! Which team are you joining?")


def carry_over(script: ScenarioBuilder) -> None:
    """Add a story: the unused leave of everyone at a site is capped, and the days that are lost are added up."""
    manager = script.new_person()
    site = script.new_firm()
    cap = script.rng.randint(5, 12)
    script.add_database(site, name="text", unused="integer")
    unused = [script.rng.randint(0, 30) for _ in range(script.draw_bulk_size() - 1)]
    unused.append(cap + script.rng.randint(1, 9))  # So that there is always something to do.
    requirements = []
    lost = 0
    for name, days in zip(script.bystanders(len(unused)), unused, strict=True):
        id = script.add_row(site, name=name, unused=days)
        if days > cap:
            requirements.append(sets(id, unused=cap))
            lost += days - cap
    text = f"In the database {site}, lower every unused above {cap} to {cap}. Tell me how many days are lost in all."
    script.add_request(manager, text, [*requirements, tells(manager, [lost])])


@handles(r"In the database (\w+), lower every unused above (\d+)")
def _cap_unused_leave(request: WorkRequest, site: str, cap: str) -> ToolCalls[None]:
    people = yield from request.list_items("wiki_query", database=site)
    lost = 0
    for person in people:
        if person["unused"] > int(cap):
            lost += person["unused"] - int(cap)
            yield from call_tool("wiki_update", id=person["id"], values={"unused": int(cap)})
    yield from request.reply(f"{lost} days are lost.")


def _add_employee(script: ScenarioBuilder, name: str, days: int) -> str:
    return script.add_row("staff", name=name, team=script.rng.choice(TOPICS), leave=days)


STORIES = (leave, onboarding, carry_over)
