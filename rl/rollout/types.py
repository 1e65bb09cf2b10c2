"""A rollout as plain data: it can be paused, sent to another actor or written to disk."""

import enum
import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter

from ninefold.core import formats
from ninefold.envs.types import Snapshot, Task, Verdict
from ninefold.harnesses.harness import Harness
from ninefold.harnesses.state import HarnessState
from ninefold.harnesses.tokens.segments import Segment, TokenKind
from ninefold.rl.models.packing import TrainingSample


class Stop(enum.StrEnum):
    """Why a rollout ended."""

    FINISHED = "finished"
    BUDGET = "budget"
    """Stopped as soon as it passed its token budget."""
    CAP = "cap"
    """Cut off by a limit on sampled tokens, the reply or the context."""
    CRASHED = "crashed"
    """Ended early, by an error in its environment."""
    LOST = "lost"
    """Ended early, by a service that is down."""


@dataclass(frozen=True)
class TokenLimits:
    """A rollout's token budget, and the caps that cut it off."""

    max_tokens: int
    """The absolute cap on sampled tokens."""
    max_context: int
    counts: str = "all"
    """What the budget counts: `all` sampled tokens, or `thinking`."""
    max_reply_tokens: int | None = None
    budget: int | None = None
    overrun_reward: float = -1.0
    """For an episode that breaks its budget, or is cut off."""

    def spent(self, thinking: int, sampled: int) -> int:
        return thinking if self.counts == "thinking" else sampled


@dataclass
class Rollout:
    """One episode: its prompt, the tokens so far, its environment's state, and at the end its verdict."""

    task: Task
    harness: Harness
    domain: str
    effort: str
    effort_message: str
    limits: TokenLimits
    group: int
    """Rollouts of one prompt share a number, and are compared with one another."""
    seed: int
    temperature: float = 1.0
    """0 is greedy."""
    segments: list[Segment] = field(default_factory=list)
    """Its token ids. Each context has a segment, so compaction or a sub-agent starts another."""
    state: HarnessState = field(default_factory=HarnessState)
    snapshot: Snapshot | None = None
    stop: Stop | None = None
    """None while it can go on."""
    verdict: Verdict | None = None
    """None once it has ended means that it is lost."""
    crash: str | None = None
    """Why it crashed or was lost."""

    def count(self, *kinds: TokenKind) -> int:
        """Count the tokens of these kinds."""
        return sum(segment.kinds.count(kind.value) for segment in self.segments for kind in kinds)

    @property
    def sampled(self) -> int:
        """How many tokens the policy has sampled."""
        return sum(len(segment.logprobs) for segment in self.segments)

    @property
    def spent(self) -> int:
        """T(y): the tokens that the budget counts."""
        return self.limits.spent(self.count(TokenKind.THINKING), self.sampled)

    @property
    def score(self) -> float:
        assert self.verdict is not None
        return self.verdict.score

    @property
    def cut_off(self) -> bool:
        return self.stop is Stop.CAP

    @property
    def crashed(self) -> bool:
        """Whether it scores 0 because a tool, the verifier or the judge failed on what the policy did."""
        return self.verdict is not None and self.verdict.crashed

    @property
    def lost(self) -> bool:
        """Whether it ended with no score, because a service was down."""
        return self.stop is not None and self.verdict is None

    def fail(self, reason: str) -> None:
        """Score it 0. One that had ended already keeps its `stop`, and so its -1 if it was over budget."""
        self.stop = self.stop or Stop.CRASHED
        self.verdict = Verdict(0.0, reason, crashed=True)
        self.crash = reason

    def lose(self, reason: str) -> None:
        """Leave it out of training and of scores."""
        self.stop = self.stop or Stop.LOST
        self.verdict = None
        self.crash = reason

    @property
    def unreadable(self) -> bool:
        """Whether it ended by itself, in a reply with no answer that the verifier could find."""
        return self.stop is Stop.FINISHED and self.verdict is not None and self.verdict.unreadable

    def training_samples(self, advantage: float | Sequence[float] = 0.0) -> list[TrainingSample]:
        """Return a training sample for each segment in which anything was sampled.

        All the tokens share the advantage, unless there is one for each.
        """
        remaining = iter(advantage) if isinstance(advantage, Sequence) else itertools.repeat(advantage)
        samples = []
        for segment in self.segments:
            if segment.logprobs:
                advantages = list(itertools.islice(remaining, len(segment.logprobs)))
                sample = TrainingSample(
                    segment.tokens, segment.sampled, advantages, segment.logprobs, segment.routes, segment.versions
                )
                samples.append(sample)
        return samples

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(replace(self, segments=[]))
        fields["segments"] = [segment.to_dict() for segment in self.segments]
        return formats.TRAJECTORY.stamped(fields)

    def outcome(self) -> dict[str, Any]:
        """Return what running it has added, as JSON-ready data."""
        return {
            "segments": [segment.to_dict() for segment in self.segments],
            "state": asdict(self.state),
            "verdict": self.verdict and asdict(self.verdict),
            "snapshot": self.snapshot,
            "stop": self.stop,
            "crash": self.crash,
        }

    def with_outcome(self, outcome: dict[str, Any]) -> "Rollout":
        return _read(vars(self) | outcome)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Rollout":
        fields = dict(saved)
        found = fields.pop("format", None)
        expected = formats.TRAJECTORY.version
        if found != expected:
            raise ValueError(f"the trajectory has format {found}; this version of Ninefold reads format {expected}")
        return _read(fields)


_READER = TypeAdapter(Rollout)


def _read(fields: dict[str, Any]) -> Rollout:
    rollout = _READER.validate_python(fields)
    for segment, saved in zip(rollout.segments, fields.get("segments", ()), strict=True):
        segment.restore_pictures(saved.get("pictures", ()))
    return rollout


def over_budget(rollout: Rollout) -> bool:
    """Tell whether a rollout spent more than its budget, or was cut off."""
    budget = rollout.limits.budget
    return rollout.stop in (Stop.BUDGET, Stop.CAP) or (budget is not None and rollout.spent > budget)


def passed(rollout: Rollout) -> bool:
    """Tell whether a rollout solved its task within its budget."""
    return rollout.verdict is not None and rollout.verdict.passed and not over_budget(rollout)


def scored(rollouts: Sequence[Rollout]) -> list[Rollout]:
    """Return the rollouts that have a score. One that lost a service is neither trained on nor part of a baseline."""
    return [rollout for rollout in rollouts if rollout.verdict is not None]
