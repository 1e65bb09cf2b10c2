"""A rollout as plain data: it can be paused, sent to another actor or written to disk."""

import enum
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from pydantic import TypeAdapter

from ninefold.core import formats
from ninefold.envs.types import Snapshot, Task, Verdict
from ninefold.harnesses.harness import Harness
from ninefold.harnesses.state import HarnessState
from ninefold.harnesses.tokens.segments import Kind, Segment
from ninefold.rl.models.packing import TrainingSample


class Stop(enum.StrEnum):
    FINISHED = "finished"
    BUDGET = "budget"
    CAP = "cap"
    """Cut off by a limit on sampled tokens, the reply or the context."""
    CRASHED = "crashed"
    """Ended early, by an error in its environment."""
    LOST = "lost"
    """Ended early, by a service that is down."""


@dataclass(frozen=True)
class TokenLimits:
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
    task: Task
    harness: Harness
    domain: str
    effort: str
    effort_message: str
    limits: TokenLimits
    group: int
    seed: int
    temperature: float = 1.0
    """0 is greedy."""
    segments: list[Segment] = field(default_factory=list)
    state: HarnessState = field(default_factory=HarnessState)
    snapshot: Snapshot | None = None
    stop: Stop | None = None
    """None while it can go on."""
    verdict: Verdict | None = None
    """None once it has ended means that it is lost."""
    crash: str | None = None
    """Why it crashed or was lost."""

    def count(self, *kinds: Kind) -> int:
        return sum(segment.kinds.count(kind.value) for segment in self.segments for kind in kinds)

    @property
    def sampled(self) -> int:
        return sum(len(segment.logprobs) for segment in self.segments)

    @property
    def spent(self) -> int:
        """T(y): the tokens that the budget counts."""
        return self.limits.spent(self.count(Kind.THINKING), self.sampled)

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

    def rows(self, advantage: float = 0.0) -> list[TrainingSample]:
        """One for each segment in which anything was sampled. They share the episode's advantage."""
        segments = [segment for segment in self.segments if segment.logprobs]
        return [
            TrainingSample(s.tokens, s.sampled, [advantage] * len(s.logprobs), s.logprobs, s.routes) for s in segments
        ]

    def to_dict(self) -> dict[str, Any]:
        return {"format": formats.TRAJECTORY.version, **asdict(self)}

    def outcome(self) -> dict[str, Any]:
        """What playing it has added."""
        verdict = self.verdict and asdict(self.verdict)
        played = {"segments": list(map(vars, self.segments)), "state": asdict(self.state), "verdict": verdict}
        return played | {"snapshot": self.snapshot, "stop": self.stop, "crash": self.crash}

    def with_outcome(self, outcome: dict[str, Any]) -> "Rollout":
        return _READER.validate_python(vars(self) | outcome)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Rollout":
        fields = dict(saved)
        if (found := fields.pop("format", None)) != formats.TRAJECTORY.version:
            raise ValueError(
                f"the trajectory has format {found}; this version of Ninefold reads format {formats.TRAJECTORY.version}"
            )
        return _READER.validate_python(fields)


_READER = TypeAdapter(Rollout)


def over_budget(rollout: Rollout) -> bool:
    budget = rollout.limits.budget
    return rollout.stop in (Stop.BUDGET, Stop.CAP) or (budget is not None and rollout.spent > budget)


def passed(rollout: Rollout) -> bool:
    return rollout.verdict is not None and rollout.verdict.passed and not over_budget(rollout)


def scored(rollouts: Sequence[Rollout]) -> list[Rollout]:
    """Those with a score. An episode that lost a service is neither trained on nor part of a baseline."""
    return [rollout for rollout in rollouts if rollout.verdict is not None]
