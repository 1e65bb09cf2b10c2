"""A rollout brought to life: its environment opened, and sampled tokens turned into actions."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from ninefold import seeds
from ninefold.envs.types import Environment, Family
from ninefold.harnesses.codec import Codec
from ninefold.harnesses.messages import CALL, END_CALL, END_THINK, THINK
from ninefold.rl.rollout.engine import Completion, Request
from ninefold.rl.rollout.types import Kind, Rollout, Segment, Stop

# (channel, marker) to the marker's own kind and the channel that follows it.
_SWITCHES = {
    (Kind.ANSWER, THINK): (Kind.BOUNDARY, Kind.THINKING),
    (Kind.THINKING, END_THINK): (Kind.BOUNDARY, Kind.ANSWER),
    (Kind.ANSWER, CALL): (Kind.CALL, Kind.CALL),
    (Kind.CALL, END_CALL): (Kind.CALL, Kind.ANSWER),
}


class Episode:
    """Holds nothing that `close` does not write back into the rollout."""

    def __init__(self, rollout: Rollout, family: Family, codec: Codec) -> None:
        self.rollout, self._family, self._codec = rollout, family, codec
        self._env: Environment | None = None
        with self._crash_guard():
            self._env = family.open(rollout.task)
            if rollout.snapshot is not None:
                self._env.restore(rollout.snapshot)
            if not rollout.segments:
                rollout.state, opening = rollout.harness.start(
                    rollout.task.prompt, self._env.tools, rollout.effort_message
                )
                rollout.segments.append(Segment())
                rollout.segments[-1].observe(codec.opening(opening))
            self._stop_at_limits()

    def request(self, id: int) -> Request:
        """Asks for no more tokens than could reach the nearest limit; if they do not, the next request goes on."""
        rollout, segment = self.rollout, self.rollout.segments[-1]
        seed = rollout.seed if len(rollout.segments) == 1 else seeds.derive(rollout.seed, len(rollout.segments))
        return Request(id, segment.tokens, self._room(), seed, rollout.temperature, len(segment.routes))

    def accept(self, completion: Completion) -> None:
        rollout, segment = self.rollout, self.rollout.segments[-1]
        start = len(segment.kinds)
        while segment.kinds[start - 1]:
            start -= 1
        segment.tokens = segment.tokens + completion.tokens
        segment.logprobs += completion.logprobs
        segment.versions += completion.versions
        segment.routes += completion.routes
        turn = segment.tokens[start:]
        segment.kinds[start:] = self._kinds(turn)
        if turn and turn[-1] in self._codec.stop_ids:
            with self._crash_guard():
                assert self._env is not None
                rollout.state, observation = rollout.harness.advance(
                    rollout.state, self._codec.read_turn(turn), self._env
                )
                if observation is None:
                    rollout.stop = Stop.FINISHED
                else:
                    segment.observe(self._codec.observation(observation))
        self._stop_at_limits()

    def close(self) -> None:
        """Keep the environment's state, and have it judged if the episode is over."""
        if self._env is None:
            return
        with self._crash_guard():
            self.rollout.snapshot = self._env.snapshot()
            if self.rollout.stop not in (None, Stop.CRASHED):
                self.rollout.verdict = self._family.verify(self.rollout.task, self._env.snapshot())
        self._env.close()

    def _kinds(self, turn: list[int]) -> Iterator[int]:
        channel = Kind.THINKING if self._codec.opens_thinking else Kind.ANSWER
        for token in turn:
            kind = Kind.BOUNDARY if token in self._codec.stop_ids else channel
            if marker := self._codec.marker(token):
                kind, channel = _SWITCHES.get((channel, marker), (channel, channel))
            yield int(kind)

    def _room(self) -> int:
        rollout, limits = self.rollout, self.rollout.limits
        rooms = [limits.max_tokens - rollout.sampled, limits.max_context - len(rollout.segments[-1].tokens)]
        # These two may be met exactly, so it takes one token more to know that they are broken.
        if limits.budget is not None:
            rooms.append(limits.budget + 1 - rollout.spent)
        if limits.max_reply_tokens is not None:
            rooms.append(limits.max_reply_tokens + 1 - rollout.count(Kind.ANSWER, Kind.CALL))
        return min(rooms)

    def _stop_at_limits(self) -> None:
        rollout = self.rollout
        if rollout.stop is None and self._room() <= 0:
            over = rollout.limits.budget is not None and rollout.spent > rollout.limits.budget
            rollout.stop = Stop.BUDGET if over else Stop.CAP

    @contextmanager
    def _crash_guard(self) -> Iterator[None]:
        try:
            yield
        except Exception:  # One broken task must not take the batch with it.
            self.rollout.stop, self.rollout.verdict, self.rollout.crash = Stop.CRASHED, None, traceback.format_exc()
