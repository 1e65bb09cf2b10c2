"""A rollout brought to life: its environment opened, and sampled tokens turned into actions."""

import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from ninefold import seeds
from ninefold.envs.types import Environment, Family
from ninefold.harnesses.dialogue import Dialogue
from ninefold.harnesses.messages import CALL_OPENERS, END_CALL, END_THINK, THINK
from ninefold.harnesses.tokens.codec import Codec
from ninefold.harnesses.tokens.segments import Kind, Segment
from ninefold.harnesses.tools.desk import Desk
from ninefold.rl.rollout.engine import Completion, Request
from ninefold.rl.rollout.types import Rollout, Stop

# (channel, marker) to the marker's own kind and the channel that follows it.
_SWITCHES = {
    (Kind.ANSWER, THINK): (Kind.BOUNDARY, Kind.THINKING),
    (Kind.THINKING, END_THINK): (Kind.BOUNDARY, Kind.ANSWER),
    **{(Kind.ANSWER, opener): (Kind.CALL, Kind.CALL) for opener in CALL_OPENERS},
    (Kind.CALL, END_CALL): (Kind.CALL, Kind.ANSWER),
}


class Episode:
    """Holds nothing that `close` does not write back into the rollout."""

    def __init__(self, rollout: Rollout, family: Family, codec: Codec, dialogue: type[Dialogue] = Dialogue) -> None:
        self.rollout, self._family, self._codec = rollout, family, codec
        self._env: Environment | None = None
        # Running counts, so that a turn costs the same however long the episode is.
        self._counts = Counter(kind for segment in rollout.segments for kind in segment.kinds if kind)
        with self._crash_guard():
            self._env = family.open(rollout.task)
            if rollout.snapshot is not None:
                self._env.restore(rollout.snapshot)
            desk = Desk(rollout.harness, self._env, rollout.state, rollout.limits.max_context, rollout.task.system)
            self._dialogue = dialogue(desk, codec, rollout.effort_message, rollout.segments)
            if not rollout.segments:
                self._dialogue.begin(rollout.task.prompt)
            self._stop_at_limits()

    @property
    def segment(self) -> Segment:
        """Where the next token goes."""
        return self._dialogue.segment

    def request(self, id: int) -> Request:
        """Asks for no more tokens than could reach the nearest limit; if they do not, the next request goes on."""
        rollout, segment, index = self.rollout, self._dialogue.segment, self._dialogue.agent.segment
        seed = seeds.derive(rollout.seed, index) if index else rollout.seed
        return Request(id, segment.tokens, self._room(), seed, rollout.temperature, len(segment.routes))

    def accept(self, completion: Completion) -> None:
        segment, start = self._dialogue.segment, self._dialogue.agent.turn_start
        segment.tokens += completion.tokens
        segment.logprobs += completion.logprobs
        segment.versions += completion.versions
        segment.routes += completion.routes
        turn = segment.tokens[start:]
        kinds = list(self._kinds(turn))[len(segment.kinds) - start :]
        segment.kinds += kinds
        self._counts.update(kinds)
        if turn and turn[-1] in self._codec.stop_ids:
            with self._crash_guard():
                self._dialogue.advance()
                if self._dialogue.finished:
                    self.rollout.stop = Stop.FINISHED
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
        limits, counts = self.rollout.limits, self._counts
        rooms = [limits.max_tokens - counts.total(), limits.max_context - len(self._dialogue.segment.tokens)]
        # These two may be met exactly, so it takes one token more to know that they are broken.
        if limits.budget is not None:
            rooms.append(limits.budget + 1 - limits.spent(counts[Kind.THINKING], counts.total()))
        if limits.max_reply_tokens is not None:
            rooms.append(limits.max_reply_tokens + 1 - counts[Kind.ANSWER] - counts[Kind.CALL])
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
