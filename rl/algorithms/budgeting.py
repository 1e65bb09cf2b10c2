"""Sampling the cold-start model to fix each problem's budget."""

import logging
from collections.abc import Sequence
from pathlib import Path

from ninefold.core import seeds
from ninefold.envs.types import Task
from ninefold.rl.algorithms.budgets import BudgetConfig, Budgets, estimate
from ninefold.rl.algorithms.workbench import Workbench

_log = logging.getLogger(__name__)


def run_budgets(
    bench: Workbench,
    config: BudgetConfig,
    domain: str,
    tasks: Sequence[Task],
    model: Path,
    like: Budgets | None,
    folder: Path,
) -> None:
    """Measure each of the tasks once. `like` has budgets that are measured already, which are kept."""
    tasks = list({task.key: task for task in tasks if not (like and task.key in like.base)}.values())
    bench.policy.load(bench.weights(model))
    cell, rollouts = (domain, next(iter(bench.efforts))), []
    for group, task in enumerate(tasks):
        rng = seeds.stream(bench.seed, "budgets", task.key)
        variants = bench.rotation.variants(bench.rotation.draw(rng), rng, most=max(2, config.samples // 2))
        for sample in range(config.samples):
            variant = variants[sample * len(variants) // config.samples]
            rollouts.append(bench.rollout(cell, task, variant, group, rng.getrandbits(63)))
    budgets = estimate(bench.saving(folder).sample(rollouts), config, like)
    if like is None and 2 * budgets.fallbacks > len(tasks):
        _log.warning(
            "The model solved only %d of %d %s problems, so RL has little to build on. "
            "Give it a longer cold start (sft.steps), or easier tasks.",
            len(tasks) - budgets.fallbacks,
            len(tasks),
            domain,
        )
    (like.extended(budgets) if like else budgets).save(folder)
