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
from ninefold.rl.rollout.heartbeat import Heartbeat, step_of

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
    done: bool = False
    result: Any = None

    @property
    def fatal(self) -> frozenset[str]:
        return frozenset(step for step, count in self.losses.items() if step and count >= _LOSSES_TO_BLAME)


@dataclass
class _Slot:
    actor: Any
    call: Any = None
    job: _Job | None = None
    """None while the actor gets ready, which on a cluster with no room left may be for ever."""
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    note: str | None = None
    since: float = field(default_factory=time.monotonic)
    """When it last showed progress."""


class ActorPool:
    """A fixed number of actors. One counts as hung after `seconds` with no progress, however long its job is."""

    def __init__(self, cluster: Cluster, spawn: Callable[[int], Any], size: int, seconds: float, retries: int) -> None:
        self._cluster = cluster
        self._spawn = spawn
        self._size = size
        self._seconds = seconds
        self._retries = retries
        self._seats: list[_Slot] = []
        self._spec: object = None
        self._losses_in_a_row = 0

    def work(self, spec: object, starts: Sequence[Callable[[Any, Heartbeat], Any]]) -> list[Any]:
        """Each of `starts` begins a call on an actor that has built `spec`. Returns their results in order."""
        if not self._seats or spec is not self._spec:
            actors = [seat.actor for seat in self._seats] or map(self._spawn, range(self._size))
            self._seats = [_Slot(actor, actor.build.remote(spec)) for actor in actors]
            self._spec = spec
        jobs = [_Job(start) for start in starts]
        waiting = deque(jobs)
        self._losses_in_a_row = 0
        while not all(job.done for job in jobs):
            interrupts.check()
            for seat in self._seats:
                if seat.call is None and waiting:
                    self._begin(seat, waiting.popleft())
            ready = self._cluster.ready([seat.call for seat in self._seats if seat.call], _SECONDS_BETWEEN_LOOKS)
            for number, seat in enumerate(self._seats):
                if seat.call is None or (seat.call not in ready and not self._is_hung(seat)):
                    continue
                try:
                    self._finish(seat)
                except ActorLost as error:
                    waiting.extendleft([seat.job] if seat.job else [])
                    self._replace(number, error)
        return [job.result for job in jobs]

    def shutdown(self) -> None:
        while self._seats:
            self._cluster.kill(self._seats.pop().actor)

    def _begin(self, seat: _Slot, job: _Job) -> None:
        seat.job = job
        seat.note = None
        seat.since = time.monotonic()
        seat.call = job.start(seat.actor, Heartbeat(seat.key, traced=bool(job.losses), fatal=job.fatal))

    def _is_hung(self, seat: _Slot) -> bool:
        note = self._cluster.read_note(seat.key)
        if note != seat.note:
            seat.note = note
            seat.since = time.monotonic()
        return time.monotonic() >= seat.since + self._seconds

    def _finish(self, seat: _Slot) -> None:
        (result,) = self._cluster.wait([seat.call], _SECONDS_BETWEEN_LOOKS)
        if seat.job:
            seat.job.result = result
            seat.job.done = True
            self._losses_in_a_row = 0
            self._cluster.drop_note(seat.key)
        seat.call = None
        seat.job = None

    def _replace(self, number: int, error: ActorLost) -> None:
        seat = self._seats[number]
        self._cluster.kill(seat.actor)
        self._losses_in_a_row += 1
        if seat.job:
            step = step_of(self._cluster.read_note(seat.key))
            seat.job.losses[step] += 1
            if step in seat.job.fatal:
                # The job will now get further.
                self._losses_in_a_row = 0
        self._cluster.drop_note(seat.key)
        if self._losses_in_a_row > self._retries * self._size:
            raise RunError(f"{self._losses_in_a_row} rollout actors were lost in a row: {first_line(error)}") from error
        _log.warning("A rollout actor is replaced, and its work sent again: %s", first_line(error))
        actor = self._spawn(number)
        self._seats[number] = _Slot(actor, actor.build.remote(self._spec))
