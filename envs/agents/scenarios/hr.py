"""Stories in human resources. Each is followed by the solver's routines for its requests."""

from ninefold.envs.agents.relay import TOPICS
from ninefold.envs.agents.scenarios.checks import creates, sets, tells
from ninefold.envs.agents.scenarios.script import Script
from ninefold.envs.agents.scenarios.solver import Steps, WorkRequest, answers, row, use


def set_up(script: Script) -> None:
    script.database("staff", name="text", team=list(TOPICS), leave="integer")
    for name in script.crowd(3):
        _employee(script, name, script.rng.randint(0, 25))


def errand(script: Script) -> str:
    name, team = script.person(), script.rng.choice(TOPICS)
    text = f"Add {name} to the staff database, with team {team} and leave {(days := script.rng.randint(15, 30))}."
    return script.order(text, [creates("row", {"database": "staff", "name": name, "team": team, "leave": days})])


@answers(r"Add (\w+) to the staff database, with team (\w+) and leave (\d+)")
def _add(request: WorkRequest, name: str, team: str, days: str) -> Steps[None]:
    yield from use("wiki_insert", database="staff", values={"name": name, "team": team, "leave": int(days)})


def leave(script: Script) -> None:
    name, left, event = script.person(), script.rng.randint(6, 20), None
    id = _employee(script, name, left)
    for _ in range(3):
        days = script.rng.randint(1, 9)
        text = (
            f"I would like {days} days off. If the staff database shows that much leave, take it off and tell me "
            '"approved" with what remains. If not, tell me "declined" with what I have.'
        )
        if days <= left:
            left -= days
            duties = [sets(id, leave=left), tells(name, ["approved", left], ["declined"])]
        else:
            duties = [tells(name, ["declined", left], ["approved"])]
        event = script.ask(name, text, duties, event)


@answers(r"I would like (\d+) days off")
def _grant(request: WorkRequest, days: str) -> Steps[None]:
    person = yield from row("staff", name=request.sender)
    if (left := person["leave"] - int(days)) < 0:
        yield from request.reply(f"Declined: you have {person['leave']}.")
    else:
        yield from use("wiki_update", id=person["id"], values={"leave": left})
        yield from request.reply(f"Approved: {left} remain.")


def onboarding(script: Script) -> None:
    manager, name, team = script.person(), script.person(), script.rng.choice(TOPICS)
    course, students = f"induction_{name}", script.crowd(2)
    script.world.receive("course", {"id": course, "role": "teacher", "students": sorted(students)})
    text = f"{name} starts today. Enrol them in the course {course}, and ask them which team they are joining."
    first = script.ask(manager, text, [sets(course, students=sorted([*students, name])), tells(name, ["team"])])
    days = script.rng.randint(15, 30)
    text = f"Thank you. Add {name} to the staff database, with team {team} and leave {days}."
    hired = creates("row", {"database": "staff", "name": name, "team": team, "leave": days})
    script.ask(name, text, [hired], first, is_reply=True)


@answers(r"(\w+) starts today\. Enrol them in the course (\w+)")
def _welcome(request: WorkRequest, name: str, course: str) -> Steps[None]:
    yield from use("courses_enrol", course=course, person=name)
    yield from use("chat_post", place=name, text="Welcome! Which team are you joining?")


def carry_over(script: Script) -> None:
    manager, site, cap = script.person(), script.firm(), script.rng.randint(5, 12)
    script.database(site, name="text", unused="integer")
    unused = [script.rng.randint(0, 30) for _ in range(script.batch() - 1)] + [cap + script.rng.randint(1, 9)]
    ids = [script.row(site, name=n, unused=days) for n, days in zip(script.crowd(len(unused)), unused, strict=True)]
    duties = [sets(id, unused=cap) for id, days in zip(ids, unused, strict=True) if days > cap]
    text = f"In the database {site}, lower every unused above {cap} to {cap}. Tell me how many days are lost in all."
    script.ask(manager, text, [*duties, tells(manager, [sum(max(0, days - cap) for days in unused)])])


@answers(r"In the database (\w+), lower every unused above (\d+)")
def _cap(request: WorkRequest, site: str, cap: str) -> Steps[None]:
    lost = 0
    for person in (yield from request.listing("wiki_query", database=site)):
        if person["unused"] > int(cap):
            lost += person["unused"] - int(cap)
            yield from use("wiki_update", id=person["id"], values={"unused": int(cap)})
    yield from request.reply(f"{lost} days are lost.")


def _employee(script: Script, name: str, days: int) -> str:
    return script.row("staff", name=name, team=script.rng.choice(TOPICS), leave=days)


STORIES = (leave, onboarding, carry_over)
