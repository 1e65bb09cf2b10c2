"""From a group's rewards to its rollouts' advantages: by a named rule, or by a user's own function."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

import numpy as np

from ninefold.core.errors import InputError
from ninefold.core.settings import setting
from ninefold.core.user_code.calls import call_user
from ninefold.core.user_code.targets import Target, user_code_errors
from ninefold.envs.custom.verdicts import fields_of
from ninefold.rl.rollout.types import Rollout, over_budget

Advantage = float | list[float]
"""A rollout's, or one for each token that it sampled."""
AdvantageRule = Callable[[Sequence[Rollout], Sequence[float]], Sequence[Advantage]]
"""Takes one group's rollouts and their rewards."""


@dataclass
class AdvantageConfig:
    """How a group's rewards become advantages."""

    kind: str | None = setting(None, choices=("centred", "normalized"))
    """`centred` is the reward less its group's mean, and `normalized` also divides by the group's standard deviation.
    With null, `rl.loss.kind` decides."""
    _target_: str | None = None
    """[Your own advantage](algorithms.md#your-own-advantage), as MODULE.NAME, in place of `kind`."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for `_target_`."""


@dataclass(frozen=True)
class Trajectory:
    """One rollout of a group, as a user's advantage function gets it."""

    reward: float
    """The score, or what replaces it in a rollout that is over budget or cut off."""
    score: float
    parts: dict[str, float]
    """The score's named parts."""
    over_budget: bool
    task: dict[str, Any]
    state: dict[str, Any]
    """The environment's final state."""
    tokens: list[int]
    """The ids that it sampled, over every turn."""
    sampling_logprobs: list[float]


def advantage_rule(config: AdvantageConfig, default_kind: str) -> AdvantageRule:
    """Return the rule that the config names."""
    if config._target_:
        return UserAdvantage(Target("rl.advantage", {**config.arguments, "_target_": config._target_}, called=True))
    normalize = (config.kind or default_kind) == "normalized"
    return lambda _, rewards: group_advantages(rewards, normalize=normalize)


def group_advantages(rewards: Sequence[float], *, normalize: bool = False) -> list[float]:
    """Return each reward less their mean. With `normalize`, as in GRPO, divide by their standard deviation."""
    # The mean of equal floats need not equal them, and such a group must give exactly zero.
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean = fmean(rewards)
    scale = stdev(rewards) + 1e-6 if normalize else 1.0
    return [(reward - mean) / scale for reward in rewards]


@dataclass(frozen=True)
class UserAdvantage:
    """A user's advantage function, whose errors and result are checked."""

    target: Target

    def __call__(self, group: Sequence[Rollout], rewards: Sequence[float]) -> list[Advantage]:
        trajectories = list(itertools.starmap(_trajectory, zip(group, rewards, strict=True)))
        with user_code_errors(self.target.key):
            given = call_user("the advantage", lambda: list(self.target.value(trajectories)))
            advantages = [np.asarray(each, dtype=float).tolist() for each in given]
        if len(advantages) != len(group) or not all(map(_fits, advantages, group)):
            raise InputError(
                f"{self.target.key}: must return, for each trajectory, a finite number or one for each of its tokens"
            )
        return advantages


def _trajectory(rollout: Rollout, reward: float) -> Trajectory:
    assert rollout.verdict is not None
    return Trajectory(
        reward=reward,
        score=rollout.score,
        parts=dict(rollout.verdict.parts),
        over_budget=over_budget(rollout),
        task=fields_of(rollout.task),
        state=dict(rollout.snapshot or {}),
        tokens=[segment.tokens[position] for segment in rollout.segments for position in segment.sampled],
        sampling_logprobs=[logprob for segment in rollout.segments for logprob in segment.logprobs],
    )


def _fits(advantage: Advantage, rollout: Rollout) -> bool:
    if isinstance(advantage, float):
        return math.isfinite(advantage)
    return np.shape(advantage) == (rollout.sampled,) and bool(np.isfinite(advantage).all())
