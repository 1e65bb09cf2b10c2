"""Actors that can be lost. One that dies or hangs is replaced, and its work goes to whichever is free first."""

import logging
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ninefold.core import interrupts
from ninefold.core.cluster import ActorLost, Cluster
from ninefold.core.errors import RunError, first_line
from ninefold.core.progress import Progress
from ninefold.rl.rollout.heartbeat import Heartbeat, episodes_of, step_of

_SECONDS_BETWEEN_LOOKS = 0.25
# An actor can be killed from outside in the middle of any step, so once proves nothing.
_LOSSES_TO_BLAME = 2
_log = logging.getLogger(__name__)


@dataclass
class _Job:
    """One call to make on some actor, and what has come of it so far."""

    start: Callable[[Any, Heartbeat], Any]
    losses: Counter[str | None] = field(default_factory=Counter)
    """How many actors it has lost, by the step that they were in."""
    ended: int = 0
    episodes: int = 0
    """These two are as its actor last reported them."""
    done: bool = False
    result: Any = None

    @property
    def fatal(self) -> frozenset[str]:
        """The steps that have ended actors often enough to be blamed."""
        return frozenset(step for step, count in self.losses.items() if step and count >= _LOSSES_TO_BLAME)


@dataclass
class _Slot:
    """One place in the pool, with its present actor and what that is doing."""

    actor: Any
    call: Any = None
    job: _Job | None = None
    """None while the actor gets ready, which on a cluster with no room left may be for ever."""
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    note: str | None = None
    since: float = field(default_factory=time.monotonic)
    """When it last showed progress."""


class ActorPool:
    """A fixed number of Ray actors. One counts as hung after `seconds` with no progress, however long its job is."""

    def __init__(self, cluster: Cluster, spawn: Callable[[int], Any], size: int, seconds: float, retries: int) -> None:
        self._cluster = cluster
        self._spawn = spawn
        self._size = size
        self._seconds = seconds
        self._retries = retries
        self._slots: list[_Slot] = []
        self._spec: object = None
        self._losses_in_a_row = 0

    def start(self, spec: object, starts: Sequence[Callable[[Any, Heartbeat], Any]]) -> Callable[[], list[Any]]:
        """Hand out jobs, and return a function that waits for their results, in order.

        Each of `starts` begins a call on an actor built for `spec`. Lost actors are replaced only during a wait.
        """
        if not self._slots or spec != self._spec:
            actors = [slot.actor for slot in self._slots] or map(self._spawn, range(self._size))
            self._slots = [_Slot(actor, actor.build.remote(spec)) for actor in actors]
            self._spec = spec
        jobs = [_Job(start) for start in starts]
        waiting = deque(jobs)
        self._losses_in_a_row = 0
        self._supervise(waiting, until=lambda: not waiting)

        def finish() -> list[Any]:
            progress = Progress("%d of this batch's %d episodes have ended")

            def is_done() -> bool:
                ended = sum(job.episodes if job.done else job.ended for job in jobs)
                progress.update(ended, sum(job.episodes for job in jobs))
                return all(job.done for job in jobs)

            self._supervise(waiting, until=is_done)
            return [job.result for job in jobs]

        return finish

    def shutdown(self) -> None:
        while self._slots:
            self._cluster.kill(self._slots.pop().actor)

    def _supervise(self, waiting: deque[_Job], until: Callable[[], bool]) -> None:
        """Give waiting jobs to free actors, collect results and replace lost actors, until a condition holds."""
        while not until():
            interrupts.check()
            for slot in self._slots:
                if slot.call is None and waiting:
                    self._begin(slot, waiting.popleft())
            if until():
                return
            ready = self._cluster.ready([slot.call for slot in self._slots if slot.call], _SECONDS_BETWEEN_LOOKS)
            for number, slot in enumerate(self._slots):
                if slot.call is None or (slot.call not in ready and not self._is_hung(slot)):
                    continue
                try:
                    self._finish(slot)
                except ActorLost as error:
                    if slot.job:
                        waiting.appendleft(slot.job)
                    self._replace(number, error)

    def _begin(self, slot: _Slot, job: _Job) -> None:
        slot.job = job
        slot.note = None
        slot.since = time.monotonic()
        slot.call = job.start(slot.actor, Heartbeat(slot.key, traced=bool(job.losses), fatal=job.fatal))

    def _is_hung(self, slot: _Slot) -> bool:
        note = self._cluster.read_note(slot.key)
        if note != slot.note:
            slot.note = note
            if slot.job:
                slot.job.ended, slot.job.episodes = episodes_of(note)
            slot.since = time.monotonic()
        return time.monotonic() >= slot.since + self._seconds

    def _finish(self, slot: _Slot) -> None:
        (result,) = self._cluster.wait([slot.call], _SECONDS_BETWEEN_LOOKS)
        if slot.job:
            slot.job.result = result
            slot.job.done = True
            self._losses_in_a_row = 0
            self._cluster.drop_note(slot.key)
        slot.call = None
        slot.job = None

    def _replace(self, number: int, error: ActorLost) -> None:
        slot = self._slots[number]
        self._cluster.kill(slot.actor)
        self._losses_in_a_row += 1
        if slot.job:
            step = step_of(self._cluster.read_note(slot.key))
            slot.job.losses[step] += 1
            if step in slot.job.fatal:
                # The job will now get further.
                self._losses_in_a_row = 0
        self._cluster.drop_note(slot.key)
        if self._losses_in_a_row > self._retries * self._size:
            raise RunError(f"{self._losses_in_a_row} rollout actors were lost in a row: {first_line(error)}") from error
        _log.warning("A rollout actor is replaced, and its work sent again: %s", first_line(error))
        actor = self._spawn(number)
        self._slots[number] = _Slot(actor, actor.build.remote(self._spec))
