"""A rollout brought to life: its environment opened, and sampled tokens turned into actions."""

import contextlib
import json
from collections import Counter
from collections.abc import Callable, Iterator

from ninefold import seeds
from ninefold.envs.types import Environment, Family
from ninefold.errors import ServiceLost, first_line
from ninefold.harnesses.dialogue import Dialogue
from ninefold.harnesses.messages import CALL_OPENERS, END_CALL, END_THINK, THINK
from ninefold.harnesses.tokens.codec import Codec
from ninefold.harnesses.tokens.segments import Kind, Segment
from ninefold.harnesses.tools.desk import Desk
from ninefold.rl.rollout.engine import Completion, Request
from ninefold.rl.rollout.types import Rollout, Stop
from ninefold.rl.rollout.watch import Watch
from ninefold.user_calls import explain, retried

# (channel, marker) to the marker's own kind and the channel that follows it.
_SWITCHES = {
    (Kind.ANSWER, THINK): (Kind.BOUNDARY, Kind.THINKING),
    (Kind.THINKING, END_THINK): (Kind.BOUNDARY, Kind.ANSWER),
    **{(Kind.ANSWER, opener): (Kind.CALL, Kind.CALL) for opener in CALL_OPENERS},
    (Kind.CALL, END_CALL): (Kind.CALL, Kind.ANSWER),
}


class Episode:
    """One rollout and its open environment. It holds nothing that `close` does not write back into the rollout.

    An error in the environment fails the episode, and a lost service loses it. Neither goes any further.
    """

    def __init__(
        self,
        rollout: Rollout,
        family: Family,
        codec: Codec,
        dialogue: type[Dialogue] = Dialogue,
        watch: Watch | None = None,
    ) -> None:
        self.rollout = rollout
        self._family = family
        self._codec = codec
        self._watch = watch or Watch()
        self._env: Environment | None = None
        # Running counts, so that a turn costs the same however long the episode is.
        self._counts = Counter(kind for segment in rollout.segments for kind in segment.kinds if kind)
        self._guarded("open", lambda: self._open(dialogue))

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
            self._guarded("act", self._act)
        self._stop_at_limits()

    def close(self) -> None:
        """Keep the environment's state, and have it judged if the episode is over."""
        if self._env is None:
            return
        if self.rollout.stop not in (Stop.CRASHED, Stop.LOST):
            self._guarded("close", self._save_and_verify)
        if self.rollout.crash:
            # It may hold what cannot be stored, and nothing will read it again.
            self.rollout.state.modules.clear()
        # The outcome is settled, whatever becomes of the cleaning up.
        with contextlib.suppress(Exception):
            self._env.close()

    def _open(self, dialogue: type[Dialogue]) -> None:
        rollout = self.rollout
        name = rollout.task.env
        env = self._env = retried(f"opening {name}", lambda: self._family.open(rollout.task))
        snapshot = rollout.snapshot
        if snapshot is not None:
            retried(f"restoring {name}", lambda: env.restore(snapshot))
        desk = Desk(rollout.harness, env, rollout.state, rollout.limits.max_context, rollout.task.system)
        self._dialogue = dialogue(desk, self._codec, rollout.effort_message, rollout.segments)
        if not rollout.segments:
            self._dialogue.begin(rollout.task.prompt)
        self._stop_at_limits()

    def _act(self) -> None:
        self._dialogue.advance()
        if self._dialogue.finished:
            self.rollout.stop = Stop.FINISHED

    def _save_and_verify(self) -> None:
        rollout = self.rollout
        env = self._env
        assert env is not None
        # A harness module's state is stored with the rollout too.
        json.dumps(rollout.state.modules)
        rollout.snapshot = retried(f"saving {rollout.task.env}", env.snapshot)
        if rollout.stop is None:
            return
        verdict = retried(f"verifying {rollout.task.env}", lambda: self._family.verify(rollout.task, env.snapshot()))
        rollout.verdict = verdict
        if verdict.crashed:
            rollout.crash = verdict.reason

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

    def _guarded(self, step: str, action: Callable[[], None]) -> None:
        rollout = self.rollout
        try:
            with self._watch.step(f"{step} {rollout.domain} {rollout.effort} {rollout.seed} {rollout.state.turns}"):
                action()
        except ServiceLost as error:
            rollout.lose(first_line(error))
        except Exception as error:
            rollout.fail(explain(error))
