"""Sampling the cold-start model to fix each problem's budget."""

import logging
from collections.abc import Sequence
from pathlib import Path

from ninefold import seeds
from ninefold.envs.types import Task
from ninefold.rl.budgets import BudgetConfig, Budgets, estimate
from ninefold.rl.stages.workbench import Workbench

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
            "The SFT model solved only %d of %d %s problems, so RL has little to build on. "
            "Train it longer, or on easier levels.",
            len(tasks) - budgets.fallbacks,
            len(tasks),
            domain,
        )
    budgets.save(folder)
