"""From verdicts to rewards, and from rewards to advantages."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev

from ninefold.rl.rollout.types import Rollout, over_budget


def reward(rollout: Rollout) -> float:
    """Return the verifier's score, or `overrun_reward` (-1 in the recipe) if it went over budget or was cut off."""
    return rollout.limits.overrun_reward if over_budget(rollout) else rollout.score


def training_rewards(rollouts: Sequence[Rollout]) -> list[float]:
    """Return each rollout's `reward`. On a scale below 0, no crash or overrun gets more than its group's least."""
    rewards = [reward(rollout) for rollout in rollouts]
    failed = [rollout.crashed or over_budget(rollout) for rollout in rollouts]
    least: dict[int, float] = defaultdict(float)
    for rollout, value, has_failed in zip(rollouts, rewards, failed, strict=True):
        if not has_failed:
            least[rollout.group] = min(least[rollout.group], value)
    return [
        min(value, least[rollout.group]) if has_failed else value
        for rollout, value, has_failed in zip(rollouts, rewards, failed, strict=True)
    ]


def advantages(rewards: Sequence[float], groups: Sequence[int], *, normalize: bool = False) -> list[float]:
    """Return each reward less its group's mean. With `normalize`, as in GRPO, divide by the group's deviation."""
    # The mean of equal floats need not equal them, and such a group must give exactly zero.
    varied = {group: values for group, values in by_group(rewards, groups).items() if len(set(values)) > 1}
    means = {group: fmean(values) for group, values in varied.items()}
    scales = {group: stdev(values) + 1e-6 if normalize else 1.0 for group, values in varied.items()}
    return [
        (value - means[group]) / scales[group] if group in varied else 0.0
        for value, group in zip(rewards, groups, strict=True)
    ]


def by_group(values: Sequence[float], groups: Sequence[int]) -> dict[int, list[float]]:
    """Gather values by the group that each belongs to."""
    members: dict[int, list[float]] = defaultdict(list)
    for value, group in zip(values, groups, strict=True):
        members[group].append(value)
    return members
