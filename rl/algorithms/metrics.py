"""What is logged about a batch of rollouts."""

from collections.abc import Sequence
from statistics import fmean

from ninefold.harnesses.tokens.segments import Kind
from ninefold.rl.algorithms.rewards import by_group, reward
from ninefold.rl.rollout.types import Rollout, over_budget, scored


def describe(rollouts: Sequence[Rollout]) -> dict[str, float]:
    failures: dict[str, float] = {
        "crashed": sum(rollout.crashed for rollout in rollouts),
        "lost": sum(rollout.lost for rollout in rollouts),
    }
    kept = scored(rollouts)
    if not kept:
        return failures
    rewards, ids = [reward(rollout) for rollout in kept], [rollout.group for rollout in kept]
    overruns = [over_budget(rollout) for rollout in kept]
    metrics = {
        "tokens": fmean(rollout.spent for rollout in kept),
        "reply_tokens": fmean(rollout.count(Kind.ANSWER) for rollout in kept),
        "malformed_calls": fmean(rollout.state.malformed_calls for rollout in kept),
        "repeated_calls": fmean(rollout.state.repeated_calls for rollout in kept),
        "compactions": fmean(rollout.state.compactions for rollout in kept),
        "subagents": fmean(rollout.state.subagents for rollout in kept),
        "over_budget": fmean(overruns),
        "cut_off": fmean(rollout.cut_off for rollout in kept),
        "unreadable": fmean(rollout.unreadable for rollout in kept),
        "groups_all_equal": fmean(len(set(group)) == 1 for group in by_group(rewards, ids).values()),
        "groups_all_over_budget": fmean(all(group) for group in by_group(overruns, ids).values()),
        "episodes": len(kept),
        **failures,
    }
    return _scores(kept) | metrics


def _scores(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Distillation does not call the judge, so there an environment that needs one has no score."""
    waiting = {rollout.task.env for rollout in rollouts if rollout.verdict and rollout.verdict.provisional}
    scored = [rollout for rollout in rollouts if rollout.task.env not in waiting]
    if not scored:
        return {}
    metrics = {"reward": fmean(map(reward, scored)), "score": fmean(rollout.score for rollout in scored)}
    for name in sorted({rollout.harness.name for rollout in scored}):
        metrics[f"harness/{name}/score"] = fmean(r.score for r in scored if r.harness.name == name)
    for name in sorted({rollout.task.env for rollout in scored}):
        metrics[f"env/{name}/score"] = fmean(r.score for r in scored if r.task.env == name)
    return metrics
