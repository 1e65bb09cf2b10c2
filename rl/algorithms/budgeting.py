"""Sampling the cold-start model to fix each problem's budget."""

import logging
from collections.abc import Sequence

from ninefold.core import seeds
from ninefold.envs.types import Task
from ninefold.rl.algorithms.budgets import BudgetConfig, Budgets, estimate
from ninefold.rl.rollout.manager import Generate
from ninefold.rl.rollout.prompts import Prompt, PromptBuilder

_log = logging.getLogger(__name__)


def measure_budgets(
    config: BudgetConfig,
    prompts: PromptBuilder,
    generate: Generate,
    domain: str,
    tasks: Sequence[Task],
    earlier: Budgets | None = None,
) -> Budgets:
    """Measure b0 for each task, at the highest effort. Budgets in `earlier` are kept, and not measured again."""
    new_tasks = {task.key: task for task in tasks if not (earlier and task.key in earlier.base)}
    cell = (domain, next(iter(prompts.efforts)))
    rollouts = []
    for group, task in enumerate(new_tasks.values()):
        rng = seeds.stream(prompts.seed, "budgets", task.key)
        for harnesses in prompts.rotation.for_budgets(rng, task.env, most=max(2, config.samples // 2)):
            for sample in range(config.samples):
                harness = harnesses[sample * len(harnesses) // config.samples]
                rollouts.append(prompts.rollout(Prompt(cell, task, harness), group, rng.getrandbits(63)))

    budgets = estimate(generate(rollouts), config, earlier)
    if earlier:
        return earlier.extended(budgets)
    if 2 * budgets.fallbacks > len(new_tasks):
        _log.warning(
            "The model solved only %d of %d %s problems, so RL has little to build on. "
            "Give it a longer cold start (sft.steps), or easier tasks.",
            len(new_tasks) - budgets.fallbacks,
            len(new_tasks),
            domain,
        )
    return budgets
