"""What is logged about a batch of rollouts."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from ninefold.harnesses.tokens.segments import TokenKind
from ninefold.rl.algorithms.budgets import Budgets
from ninefold.rl.algorithms.rewards import by_group, reward
from ninefold.rl.rollout.types import Rollout, over_budget, passed, scored

LENGTH_PERCENTILES = {f"length_over_b0/p{percent}": percent for percent in (25, 50, 75, 90)}


def rollout_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Return a step's rewards, lengths and failures. Means leave out the episodes that were lost."""
    failures: dict[str, float] = {
        "crashed": sum(rollout.crashed for rollout in rollouts),
        "lost": sum(rollout.lost for rollout in rollouts),
    }
    kept = scored(rollouts)
    if not kept:
        return failures
    rewards = [reward(rollout) for rollout in kept]
    groups = [rollout.group for rollout in kept]
    overruns = [over_budget(rollout) for rollout in kept]
    metrics = {
        "tokens": fmean(rollout.spent for rollout in kept),
        "reply_tokens": fmean(rollout.count(TokenKind.ANSWER) for rollout in kept),
        "malformed_calls": fmean(rollout.state.malformed_calls for rollout in kept),
        "repeated_calls": fmean(rollout.state.repeated_calls for rollout in kept),
        "compactions": fmean(rollout.state.compactions for rollout in kept),
        "subagents": fmean(rollout.state.subagents for rollout in kept),
        "over_budget": fmean(overruns),
        "cut_off": fmean(rollout.cut_off for rollout in kept),
        "unreadable": fmean(rollout.unreadable for rollout in kept),
        "groups_all_equal": fmean(len(set(group)) == 1 for group in by_group(rewards, groups).values()),
        "groups_all_over_budget": fmean(all(group) for group in by_group(overruns, groups).values()),
        "episodes": len(kept),
        **failures,
    }
    return _scores(kept) | metrics


def length_metrics(rollouts: Sequence[Rollout], budgets: Mapping[str, Budgets]) -> dict[str, float]:
    """Return percentiles of the passing rollouts' lengths, each as a multiple of its b0. `budgets` is by domain."""
    ratios = [
        rollout.spent / budgets[rollout.domain].b0(rollout.task.key, rollout.harness.style)
        for rollout in rollouts
        if rollout.limits.budget is not None and rollout.domain in budgets and passed(rollout)
    ]
    if not ratios:
        return {}
    return {name: float(np.percentile(ratios, percent)) for name, percent in LENGTH_PERCENTILES.items()}


def _scores(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Return mean rewards and scores. Distillation does not call the judge, so judged tasks have none."""
    waiting = {rollout.task.env for rollout in rollouts if rollout.verdict and rollout.verdict.provisional}
    final = [rollout for rollout in rollouts if rollout.task.env not in waiting]
    if not final:
        return {}
    metrics = {"reward": fmean(map(reward, final)), "score": fmean(rollout.score for rollout in final)}
    for name in sorted({rollout.harness.name for rollout in final}):
        metrics[f"harness/{name}/score"] = fmean(r.score for r in final if r.harness.name == name)
    for name in sorted({rollout.task.env for rollout in final}):
        metrics[f"env/{name}/score"] = fmean(r.score for r in final if r.task.env == name)
    parts = [rollout.verdict.parts for rollout in final if rollout.verdict]
    for name in sorted(set().union(*parts)):
        metrics[f"reward/{name}"] = fmean(own[name] for own in parts if name in own)
    return metrics
