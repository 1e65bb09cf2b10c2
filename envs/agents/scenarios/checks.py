"""Judging each event by what changed on its day. Any change that no event asked for is collateral.

An event has `day`, `sender`, `duties`, and `after`: the number of an event that must be done for it to happen.
A duty is one of the dictionaries that `sets`, `creates` and `tells` make.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ninefold.envs.agents.apps.world import Change, Record, World
from ninefold.envs.types import Verdict

Requirement = dict[str, Any]
Event = dict[str, Any]
COLLATERAL_COST = 0.2
MOST_MESSAGES = 10
"""To one person in a day. More are collateral."""
_DENIED = re.compile(r"(?:not|n't|never)(?: (?:be|been|yet))* \w+")
_NONE = re.compile(r"\b(?:none|nobody|no one|zero)\b")
_NUMBER = re.compile(r"\b\d+(?:,\d{3})*(?:\.\d+)?\b")


def sets(id: str, **values: Any) -> Requirement:
    return {"do": "set", "id": id, "values": values}


def creates(kind: str, values: Record, says: Sequence[object] = ()) -> Requirement:
    return {"do": "create", "kind": kind, "values": values, "says": list(map(str, says)), "never": []}


def tells(person: str, says: Sequence[object], never: Sequence[str] = ()) -> Requirement:
    """By mail, by direct message, or in a thread that the person began."""
    return {"do": "tell", "person": person, "says": list(map(str, says)), "never": list(never)}


def judge(events: Sequence[Event], happened: Sequence[int], world: World) -> Verdict:
    days = world.changes()
    done = {n for n in happened if is_done(events[n], days.get(events[n]["day"], []), world)}
    strays = []
    for day, changes in days.items():
        # Work that comes late earns nothing, and costs nothing either.
        open_ = [events[n] for n in happened if events[n]["day"] == day or (events[n]["day"] < day and n not in done)]
        people, sent = _concerned(open_, events), Counter[str]()
        for change in changes:
            sent.update(audience := _audience(change, world))
            if audience:
                harmless = all(person in people and sent[person] <= MOST_MESSAGES for person in audience)
            else:
                harmless = _asked_for(change, open_)
            strays += [] if harmless else [change.id]
    reason = f"{len(done)} of {len(events)} events done"
    if missed := [event for n, event in enumerate(events) if n not in done]:
        reason += f"; first missed: {missed[0]['sender']}'s on day {missed[0]['day']}"
    if strays:
        reason += f"; collateral changes: {', '.join(strays[:5])}"
    return Verdict(max(0.0, len(done) / len(events) - COLLATERAL_COST * len(strays)), reason)


def is_done(event: Event, changes: Sequence[Change], world: World) -> bool:
    return all(_is_met(duty, changes, event["numbers"], world) for duty in event["duties"])


def messages_to(person: str, changes: Sequence[Change], world: World) -> list[Change]:
    return [change for change in changes if person in _audience(change, world)]


def numbers_in(text: str) -> list[float]:
    return sorted({float(number.replace(",", "")) for number in _NUMBER.findall(text)})


def _is_met(duty: Requirement, changes: Sequence[Change], quoted: list[float], world: World) -> bool:
    if duty["do"] == "set":
        return any(change.id == duty["id"] and _has(change.after, duty["values"]) for change in changes)
    if duty["do"] == "tell":
        found = messages_to(duty["person"], changes, world)
    elif len(found := [change for change in changes if _is_new(change, duty)]) > 1:
        if duty["kind"] != "draft":
            return False
        found = found[-1:]
    parts = (change.after.get(key, "") for change in found if change.after for key in ("subject", "text"))
    text, wanted = "\n".join(parts).lower(), set(numbers_in(" ".join(duty["says"])))
    words = set(re.findall(r"\w+", _DENIED.sub("", text)))
    given = set(numbers_in(_NONE.sub("0", text) if 0 in wanted else text))
    # A number that is neither the answer nor in the request is a hedge.
    exact = not wanted or wanted <= given <= wanted.union(quoted)
    said = words.issuperset(word for word in duty["says"] if not word.isdigit())
    return bool(found) and exact and said and words.isdisjoint(duty["never"])


def _concerned(open_: Sequence[Event], events: Sequence[Event]) -> set[str]:
    """Who may be written to: whoever the work names, and whoever asked for it or for what led to it."""
    people = set[str]()
    for event in open_:
        for duty in event["duties"]:
            people.update([duty["person"]] if duty["do"] == "tell" else [])
            people.update(duty["values"]["to"] if duty.get("kind") == "mail" else [])
        chain = [event]
        while chain[-1]["after"] is not None:
            chain.append(events[chain[-1]["after"]])
        people.update(link["sender"] for link in chain)
    return people


def _asked_for(change: Change, events: Sequence[Event]) -> bool:
    duties = [duty for event in events for duty in event["duties"]]
    if change.kind == "draft":
        return True
    if change.before is None:
        return any(duty["do"] == "create" and _is_new(change, duty) for duty in duties)
    allowed = {key for duty in duties if duty["do"] == "set" and duty["id"] == change.id for key in duty["values"]}
    return _has(change.after, {key: value for key, value in change.before.items() if key not in allowed})


def _is_new(change: Change, duty: Requirement) -> bool:
    if change.before is not None or change.after is None or change.kind != duty["kind"]:
        return False
    if "to" in duty["values"]:
        return set(duty["values"]["to"]) <= set(change.after["to"])
    return _has(change.after, duty["values"])


def _has(record: Record | None, values: Record) -> bool:
    return record is not None and all(record.get(key) == value for key, value in values.items())


def _audience(change: Change, world: World) -> list[str]:
    if change.before is not None or change.after is None or change.kind not in ("mail", "message"):
        return []
    if change.kind == "mail":
        return list(change.after["to"])
    place, thread = change.after["place"], change.after["thread"]
    return [world.get("message", thread)["from"] if thread and place.startswith("#") else place]
