"""The state that the apps share: records by id, a clock, and a log from which each day's changes can be told."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ninefold.envs.types import Snapshot, ToolError

Record = dict[str, Any]
"""A mail, a page, a row or any other item of an app. It has an `id`."""
ME = "me"
"""The agent's own name."""
DAY = 24 * 60
"""In minutes."""
MAX_RECORDS = 20_000
_ID_PREFIXES = {
    "mail": "m",
    "draft": "d",
    "page": "p",
    "row": "r",
    "message": "c",
    "assignment": "a",
    "submission": "s",
}
"""People, channels, databases and courses go by their names instead."""
KINDS = (*_ID_PREFIXES, "person", "channel", "database", "course")


@dataclass(frozen=True)
class Change:
    """The net effect of one day's work on one record. None stands for a record that does not exist."""

    kind: str
    id: str
    before: Record | None
    after: Record | None


class World:
    """Holds the apps' records by kind and id, and logs what the agent changes.

    Records are replaced, never changed in place, so the log can hold on to old ones.
    """

    def __init__(self, state: Snapshot | None = None) -> None:
        # The log maps a day to the ids that changed on it, each with its kind and the record as the day began.
        empty = {"time": DAY, "serial": 0, "tables": {kind: {} for kind in KINDS}, "log": {}}
        self._state: Snapshot = json.loads(json.dumps(state or empty))
        self._tables: dict[str, dict[str, Record]] = self._state["tables"]

    def snapshot(self) -> Snapshot:
        """Return the state as JSON-ready data. It shares the records, which nobody changes."""
        tables = {kind: dict(table) for kind, table in self._tables.items()}
        log = {day: dict(entries) for day, entries in self._state["log"].items()}
        return self._state | {"tables": tables, "log": log}

    @property
    def time(self) -> int:
        """The time in minutes. The first day is day 1."""
        return int(self._state["time"])

    @time.setter
    def time(self, minutes: int) -> None:
        self._state["time"] = minutes

    def get(self, kind: str, id: str) -> Record:
        """Return a record. Raises ToolError if there is none."""
        record = self._tables[kind].get(id)
        if record is None:
            raise ToolError(f"no such {kind}")
        return record

    def every(self, kind: str) -> Iterator[Record]:
        """Iterate over the records of a kind, oldest first."""
        return iter(self._tables[kind].values())

    def new_id(self, kind: str) -> str:
        self._state["serial"] += 1
        return f"{_ID_PREFIXES[kind]}{self._state['serial']}"

    def receive(self, kind: str, fields: Record) -> Record:
        """Add a record that is not the agent's doing, and so is not logged."""
        id = fields.get("id") or self.new_id(kind)
        record = {"id": id, **fields}
        self._tables[kind][id] = record
        return record

    def create(self, kind: str, fields: Record) -> Record:
        """Add a record that the agent made."""
        if sum(map(len, self._tables.values())) >= MAX_RECORDS:
            raise ToolError(f"the workspace holds at most {MAX_RECORDS} items")
        id = self.new_id(kind)
        self._log_change(kind, id)
        return self.receive(kind, {"id": id, **fields})

    def update(self, kind: str, id: str, fields: Record) -> None:
        """Set some fields of a record, for the agent."""
        self._log_change(kind, id)
        self._tables[kind][id] = self._tables[kind][id] | fields

    def remove(self, kind: str, id: str) -> None:
        """Delete a record, for the agent."""
        self._log_change(kind, id)
        del self._tables[kind][id]

    def changes(self) -> dict[int, list[Change]]:
        """Return the agent's changes, by day.

        What was undone on the same day is no change, so only the state counts and not the route to it.
        """
        # Going back in time, a record ends a day as it began the next day on which it changed.
        before_next_change: dict[str, Record | None] = {}
        by_day = {}
        for day in sorted(self._state["log"], key=int, reverse=True):
            changes = []
            for id, (kind, before) in self._state["log"][day].items():
                after = before_next_change.get(id, self._tables[kind].get(id))
                before_next_change[id] = before
                if before != after:
                    changes.append(Change(kind, id, before, after))
            by_day[int(day)] = changes
        return by_day

    def _log_change(self, kind: str, id: str) -> None:
        """Log a record before it changes. Only the first entry of a day is kept."""
        today = self._state["log"].setdefault(str(self.time // DAY), {})
        today.setdefault(id, [kind, self._tables[kind].get(id)])


def format_time(minutes: int) -> str:
    """Format a time, as in `day 2 09:30`."""
    return f"day {minutes // DAY} {minutes % DAY // 60:02}:{minutes % 60:02}"
