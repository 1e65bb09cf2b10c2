"""How the driver follows an actor at work: whether it is making progress, and which episode it died in."""

import contextlib
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from ninefold.core.cluster import post_note
from ninefold.core.user_code.calls import CallFailed

_SECONDS_BETWEEN_NOTES = 1.0


@dataclass
class Heartbeat:
    """Posts an actor's progress to the driver. Here a *step* is one entry into an episode's environment."""

    key: str | None = None
    """Where notes are posted. With None, nobody is watching."""
    traced: bool = False
    """Whether each step is announced. That takes time, so it is only for a job that has lost an actor."""
    fatal: frozenset[str] = frozenset()
    """Steps that have ended actors before. Each fails its episode, and is not run."""
    _notes: int = 0
    _last: float = field(default=0.0, repr=False)

    def progress(self) -> None:
        """Say that the actor is alive, unless it has just done so."""
        if time.monotonic() - self._last >= _SECONDS_BETWEEN_NOTES:
            self._post(None)

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Guard one step. Raises CallFailed for one that is known to end its actor."""
        if name in self.fatal:
            raise CallFailed("its environment or verifier ended the actor's process, or hung beyond interruption")
        if self.traced:
            self._post(name)
        try:
            yield
        finally:
            if self.traced:
                self._post(None)
            self.progress()

    def _post(self, step: str | None) -> None:
        self._notes += 1
        self._last = time.monotonic()
        if self.key:
            post_note(self.key, json.dumps([self._notes, step]))


def step_of(note: str | None) -> str | None:
    """Return the step that an actor was in when it posted `note`."""
    return json.loads(note)[1] if note else None
