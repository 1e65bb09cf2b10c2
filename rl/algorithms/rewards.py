"""From verdicts to rewards."""

from collections import defaultdict
from collections.abc import Sequence

from ninefold.rl.rollout.types import Rollout, over_budget, scored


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


def has_equal_rewards(group: Sequence[Rollout]) -> bool:
    """Tell whether a group has nothing to teach. One that waits for the judge may yet have."""
    kept = scored(group)
    is_unjudged = any(rollout.verdict and rollout.verdict.provisional for rollout in kept)
    return not is_unjudged and len(set(training_rewards(kept))) < 2


def by_group(values: Sequence[float], groups: Sequence[int]) -> dict[int, list[float]]:
    """Gather values by the group that each belongs to."""
    members: dict[int, list[float]] = defaultdict(list)
    for value, group in zip(values, groups, strict=True):
        members[group].append(value)
    return members
