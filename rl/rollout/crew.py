"""Actors that can be lost. One that dies or hangs is replaced, and its work goes to whichever is free first."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ninefold import interrupts
from ninefold.errors import RunError, first_line
from ninefold.rl.cluster import Cluster, Lost

_SECONDS_BETWEEN_LOOKS = 0.25
_log = logging.getLogger(__name__)


@dataclass
class _Seat:
    actor: Any
    call: Any = None
    job: int | None = None
    """None while the actor gets ready, which on a cluster with no room left may be for ever."""
    since: float = field(default_factory=time.monotonic)


class Crew:
    def __init__(self, cluster: Cluster, spawn: Callable[[int], Any], size: int, seconds: float, retries: int) -> None:
        self._cluster, self._spawn, self._size, self._seconds, self._retries = cluster, spawn, size, seconds, retries
        self._seats: list[_Seat] = []
        self._spec: object = None

    def work(self, spec: object, jobs: Sequence[Callable[[Any], Any]]) -> list[Any]:
        """Each job starts a call on an actor that has built `spec`. Returns their results in order."""
        if not self._seats or spec is not self._spec:
            actors = [seat.actor for seat in self._seats] or map(self._spawn, range(self._size))
            self._seats, self._spec = [_Seat(actor, actor.build.remote(spec)) for actor in actors], spec
        waiting, results, losses = deque(range(len(jobs))), dict[int, Any](), 0
        while len(results) < len(jobs):
            interrupts.check()
            for seat in self._seats:
                if seat.call is None and waiting:
                    seat.job, seat.since = waiting.popleft(), time.monotonic()
                    seat.call = jobs[seat.job](seat.actor)
            ready = self._cluster.ready([seat.call for seat in self._seats if seat.call], _SECONDS_BETWEEN_LOOKS)
            for number, seat in enumerate(self._seats):
                if seat.call is None or (seat.call not in ready and time.monotonic() < seat.since + self._seconds):
                    continue
                try:
                    (result,) = self._cluster.wait([seat.call], _SECONDS_BETWEEN_LOOKS)
                except Lost as error:
                    if (losses := losses + 1) > self._retries * self._size:
                        raise RunError(f"{losses} rollout actors were lost in a row: {first_line(error)}") from error
                    _log.warning("A rollout actor is replaced, and its work sent again: %s", first_line(error))
                    waiting.extendleft([] if seat.job is None else [seat.job])
                    self._cluster.kill(seat.actor)
                    actor = self._spawn(number)
                    self._seats[number] = _Seat(actor, actor.build.remote(spec))
                    continue
                if seat.job is not None:
                    results[seat.job], losses = result, 0
                seat.call = seat.job = None
        return [results[job] for job in range(len(jobs))]

    def dismiss(self) -> None:
        while self._seats:
            self._cluster.kill(self._seats.pop().actor)
