"""A scenario's verifier. It scores each event by what changed on its day, and penalises changes that none asked for."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ninefold.envs.agents.apps.world import Change, Record, World
from ninefold.envs.types import Verdict

Requirement = dict[str, Any]
"""One thing that an event asks for, as `sets`, `creates` or `tells` makes it."""
Event = dict[str, Any]
"""A request to the agent, as JSON-ready data:

- `day`, `minute` and `sender`;
- `arrives`: the kind and record of each item that comes with it, with the request itself last;
- `duties`: its requirements;
- `numbers`: those in the request's text, which a reply may repeat;
- `after`: the index of an event that must be done for this one to happen, or None;
- `is_reply`: whether it answers a message that the agent sent for that event.
"""
COLLATERAL_COST = 0.2
"""What each change that no event asked for takes off the score."""
MAX_MESSAGES = 10
"""To one person in a day. More are collateral."""
_NEGATED_WORD = re.compile(r"(?:not|n't|never)(?: (?:be|been|yet))* \w+")
_ZERO_WORD = re.compile(r"\b(?:none|nobody|no one|zero)\b")
_NUMBER = re.compile(r"\b\d+(?:,\d{3})*(?:\.\d+)?\b")


def sets(id: str, **values: Any) -> Requirement:
    """Require that a record is changed to have these values."""
    return {"do": "set", "id": id, "values": values}


def creates(kind: str, values: Record, says: Sequence[object] = ()) -> Requirement:
    """Require one new record that has these values, and whose text has the words and numbers of `says`."""
    return {"do": "create", "kind": kind, "values": values, "says": list(map(str, says)), "never": []}


def tells(person: str, says: Sequence[object], never: Sequence[str] = ()) -> Requirement:
    """Require that a person is told all of `says` and none of `never`.

    It may be by mail, by direct message, or in a thread that the person began.
    """
    return {"do": "tell", "person": person, "says": list(map(str, says)), "never": list(never)}


def score_events(events: Sequence[Event], happened: Sequence[int], world: World) -> Verdict:
    """Score an episode: the share of events that were done, less the cost of collateral changes.

    `happened` has the indices of the events that reached the agent.
    """
    changes_by_day = world.changes()
    done = {index for index in happened if is_done(events[index], changes_by_day.get(events[index]["day"], []), world)}

    collateral = []
    for day, changes in changes_by_day.items():
        open_events = []
        for index in happened:
            event = events[index]
            # Work that comes late earns nothing, and costs nothing either.
            is_overdue = event["day"] < day and index not in done
            if event["day"] == day or is_overdue:
                open_events.append(event)
        collateral += _collateral_ids(changes, open_events, events, world)

    reason = f"{len(done)} of {len(events)} events done"
    missed = [event for index, event in enumerate(events) if index not in done]
    if missed:
        reason += f"; first missed: {missed[0]['sender']}'s on day {missed[0]['day']}"
    if collateral:
        reason += f"; collateral changes: {', '.join(collateral[:5])}"
    return Verdict(max(0.0, len(done) / len(events) - COLLATERAL_COST * len(collateral)), reason)


def is_done(event: Event, changes: Sequence[Change], world: World) -> bool:
    """Whether one day's changes meet all of an event's requirements."""
    return all(_is_met(requirement, changes, event["numbers"], world) for requirement in event["duties"])


def messages_to(person: str, changes: Sequence[Change], world: World) -> list[Change]:
    """Return the changes that are a new mail or chat message to a person."""
    return [change for change in changes if person in _recipients(change, world)]


def numbers_in(text: str) -> list[float]:
    """Return the distinct numbers that a text has in digits, from the least."""
    return sorted({float(number.replace(",", "")) for number in _NUMBER.findall(text)})


def _is_met(requirement: Requirement, changes: Sequence[Change], request_numbers: list[float], world: World) -> bool:
    if requirement["do"] == "set":
        return any(change.id == requirement["id"] and _has(change.after, requirement["values"]) for change in changes)
    if requirement["do"] == "tell":
        written = messages_to(requirement["person"], changes, world)
    else:
        written = [change for change in changes if _is_required_record(change, requirement)]
        # Only a draft may be written again, and then the last one counts.
        if len(written) > 1 and requirement["kind"] != "draft":
            return False
        written = written[-1:]
    if not written:
        return False

    texts = []
    for change in written:
        if change.after:
            texts += [change.after.get("subject", ""), change.after.get("text", "")]
    text = "\n".join(texts).lower()
    return _has_numbers(text, requirement, request_numbers) and _has_words(text, requirement)


def _has_numbers(text: str, requirement: Requirement, request_numbers: list[float]) -> bool:
    wanted = set(numbers_in(" ".join(requirement["says"])))
    if not wanted:
        return True
    if 0 in wanted:
        text = _ZERO_WORD.sub("0", text)
    given = set(numbers_in(text))
    # A number that is neither the answer nor in the request is a hedge.
    return wanted <= given <= wanted.union(request_numbers)


def _has_words(text: str, requirement: Requirement) -> bool:
    """Whether the text has the required words and none of the forbidden. A word after a negation does not count."""
    given = set(re.findall(r"\w+", _NEGATED_WORD.sub("", text)))
    wanted = [word for word in requirement["says"] if not word.isdigit()]
    return given.issuperset(wanted) and given.isdisjoint(requirement["never"])


def _collateral_ids(
    changes: Sequence[Change], open_events: Sequence[Event], events: Sequence[Event], world: World
) -> list[str]:
    """Return the ids of those of one day's changes that no open event calls for."""
    allowed_recipients = _allowed_recipients(open_events, events)
    sent = Counter[str]()
    ids = []
    for change in changes:
        recipients = _recipients(change, world)
        sent.update(recipients)
        if recipients:
            is_allowed = all(person in allowed_recipients and sent[person] <= MAX_MESSAGES for person in recipients)
        else:
            is_allowed = _was_asked_for(change, open_events)
        if not is_allowed:
            ids.append(change.id)
    return ids


def _allowed_recipients(open_events: Sequence[Event], events: Sequence[Event]) -> set[str]:
    """Return who may be written to: whoever the work names, and whoever asked for it or for what led to it."""
    people = set[str]()
    for event in open_events:
        for requirement in event["duties"]:
            if requirement["do"] == "tell":
                people.add(requirement["person"])
            if requirement.get("kind") == "mail":
                people.update(requirement["values"]["to"])
        people.add(event["sender"])
        cause = event
        while cause["after"] is not None:
            cause = events[cause["after"]]
            people.add(cause["sender"])
    return people


def _was_asked_for(change: Change, events: Sequence[Event]) -> bool:
    """Whether a change makes a required record, or touches only fields that must be set. A draft is always allowed."""
    if change.kind == "draft":
        return True
    requirements = [requirement for event in events for requirement in event["duties"]]
    if change.before is None:
        return any(each["do"] == "create" and _is_required_record(change, each) for each in requirements)
    may_change = set()
    for requirement in requirements:
        if requirement["do"] == "set" and requirement["id"] == change.id:
            may_change.update(requirement["values"])
    must_stay = {key: value for key, value in change.before.items() if key not in may_change}
    return _has(change.after, must_stay)


def _is_required_record(change: Change, requirement: Requirement) -> bool:
    """Whether a change makes the record that a `creates` requires. A mail may go to more people than it names."""
    if change.before is not None or change.after is None or change.kind != requirement["kind"]:
        return False
    if "to" in requirement["values"]:
        return set(requirement["values"]["to"]) <= set(change.after["to"])
    return _has(change.after, requirement["values"])


def _has(record: Record | None, values: Record) -> bool:
    return record is not None and all(record.get(key) == value for key, value in values.items())


def _recipients(change: Change, world: World) -> list[str]:
    """Return whom a new mail or chat message is for. Any other change has no recipients."""
    if change.before is not None or change.after is None or change.kind not in ("mail", "message"):
        return []
    if change.kind == "mail":
        return list(change.after["to"])
    place = change.after["place"]
    thread = change.after["thread"]
    if thread and place.startswith("#"):
        # A reply in a channel is for whoever began the thread.
        return [world.get("message", thread)["from"]]
    return [place]
