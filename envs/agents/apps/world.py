"""The state that the apps share: records by id, a clock, and a log from which each day's changes can be told."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ninefold.envs.types import Snapshot, ToolError

Record = dict[str, Any]
ME = "me"
DAY = 24 * 60
MAX_RECORDS = 20_000
_PREFIXES = {
    "mail": "m",
    "draft": "d",
    "page": "p",
    "row": "r",
    "message": "c",
    "assignment": "a",
    "submission": "s",
}
"""People, channels, databases and courses go by their names instead."""
KINDS = (*_PREFIXES, "person", "channel", "database", "course")


@dataclass(frozen=True)
class Change:
    """What a day's work did to one record, in the end. None is a record that does not exist."""

    kind: str
    id: str
    before: Record | None
    after: Record | None


class World:
    """Records are replaced, never changed in place, so the log can hold on to old ones."""

    def __init__(self, state: Snapshot | None = None) -> None:
        empty = {"time": DAY, "serial": 0, "tables": {kind: {} for kind in KINDS}, "log": {}}
        self._state: Snapshot = json.loads(json.dumps(state or empty))
        self._tables: dict[str, dict[str, Record]] = self._state["tables"]

    def snapshot(self) -> Snapshot:
        """It shares the records, which nobody changes."""
        nested = {key: {name: dict(inner) for name, inner in self._state[key].items()} for key in ("tables", "log")}
        return self._state | nested

    @property
    def time(self) -> int:
        """In minutes. The first day is day 1."""
        return int(self._state["time"])

    @time.setter
    def time(self, minutes: int) -> None:
        self._state["time"] = minutes

    def get(self, kind: str, id: str) -> Record:
        if (record := self._tables[kind].get(id)) is None:
            raise ToolError(f"no such {kind}")
        return record

    def every(self, kind: str) -> Iterator[Record]:
        """Oldest first."""
        return iter(self._tables[kind].values())

    def new_id(self, kind: str) -> str:
        self._state["serial"] += 1
        return f"{_PREFIXES[kind]}{self._state['serial']}"

    def receive(self, kind: str, fields: Record) -> Record:
        """Add a record that is someone else's doing."""
        id = fields.get("id") or self.new_id(kind)
        record = self._tables[kind][id] = {"id": id, **fields}
        return record

    def create(self, kind: str, fields: Record) -> Record:
        if sum(map(len, self._tables.values())) >= MAX_RECORDS:
            raise ToolError(f"the workspace holds at most {MAX_RECORDS} items")
        self._note(kind, id := self.new_id(kind))
        return self.receive(kind, {"id": id, **fields})

    def update(self, kind: str, id: str, fields: Record) -> None:
        self._note(kind, id)
        self._tables[kind][id] = self._tables[kind][id] | fields

    def remove(self, kind: str, id: str) -> None:
        self._note(kind, id)
        del self._tables[kind][id]

    def changes(self) -> dict[int, list[Change]]:
        """By day. What was undone on the same day is no change, so only the state counts and not the route to it."""
        later: dict[str, Record | None] = {}
        days = {}
        for day in sorted(self._state["log"], key=int, reverse=True):
            found = []
            for id, (kind, before) in self._state["log"][day].items():
                after, later[id] = later.get(id, self._tables[kind].get(id)), before
                found += [Change(kind, id, before, after)] if before != after else []
            days[int(day)] = found
        return days

    def _note(self, kind: str, id: str) -> None:
        today = self._state["log"].setdefault(str(self.time // DAY), {})
        today.setdefault(id, [kind, self._tables[kind].get(id)])


def clock(minutes: int) -> str:
    return f"day {minutes // DAY} {minutes % DAY // 60:02}:{minutes % 60:02}"
