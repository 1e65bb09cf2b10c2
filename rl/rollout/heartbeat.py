"""How the driver follows an actor at work: whether it is making progress, and which episode it died in."""

import contextlib
import json
import resource
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ninefold.core.cluster import post_note
from ninefold.core.user_code.calls import CallFailed

_SECONDS_BETWEEN_NOTES = 1.0
# A MiB, which is more than Ray's own logs write in a second.
_BLOCKS_THAT_ARE_PROGRESS = 2048


@dataclass
class Heartbeat:
    """Posts an actor's progress to the driver. Here a *step* is one entry into an episode's environment."""

    key: str | None = None
    """Where notes are posted. With None, nobody is watching."""
    traced: bool = False
    """Whether each step is announced. That takes time, so it is only for a job that has lost an actor."""
    fatal: frozenset[str] = frozenset()
    """Steps that have ended actors before. Each fails its episode, and is not run."""
    count_ended: Callable[[], tuple[int, int]] | None = None
    """Gives how many of the job's episodes have ended, and how many it has."""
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
            post_note(self.key, json.dumps([self._notes, step, self.count_ended() if self.count_ended else (0, 0)]))


def report_activity(_actor: object, key: str) -> None:
    """From now on, post a note under `key` each second in which the calling thread moved or the process used the disk.

    This is for a process that runs none of a user's code, such as a rank. Its hangs are waits: for a collective, a GPU
    or a file. CPU time would not tell, since NCCL spins while it waits.
    """
    thread = threading.get_ident()

    def watch() -> None:
        position = None
        blocks = 0
        while True:
            time.sleep(_SECONDS_BETWEEN_NOTES)
            usage = resource.getrusage(resource.RUSAGE_SELF)
            new_position = _position_of(thread)
            new_blocks = usage.ru_inblock + usage.ru_oublock
            if new_position != position or new_blocks - blocks >= _BLOCKS_THAT_ARE_PROGRESS:
                post_note(key, uuid.uuid4().hex)
            position = new_position
            blocks = new_blocks

    threading.Thread(target=watch, name="activity", daemon=True).start()


def _position_of(thread: int) -> list[tuple[int, int]]:
    """Return the instruction that each of a thread's frames is at. No frame is kept, or its tensors would be."""
    top = sys._current_frames().get(thread)
    return [(id(frame), frame.f_lasti) for frame, _ in traceback.walk_stack(top)] if top else []


def step_of(note: str | None) -> str | None:
    """Return the step that an actor was in when it posted `note`."""
    return json.loads(note)[1] if note else None


def episodes_of(note: str | None) -> tuple[int, int]:
    """Return how many of its episodes had ended when an actor posted `note`, and how many it had."""
    ended, total = json.loads(note)[2] if note else (0, 0)
    return ended, total
