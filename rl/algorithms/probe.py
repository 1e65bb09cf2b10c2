"""Held-out scores during training. They are logged, and steer nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

from ninefold.core.settings import setting
from ninefold.envs.sources import Split
from ninefold.rl.rollout.manager import Generate
from ninefold.rl.rollout.prompts import Cell, PromptBuilder
from ninefold.rl.rollout.types import Rollout
from ninefold.rl.training.tracking import StageLog, is_due


@dataclass
class ProbeConfig:
    """Held-out scores during training. They are logged, and steer nothing."""

    times: int = setting(4, at_least=0)
    """How often each stage that trains is scored. The times are evenly spaced, and the last is after its last step."""
    tasks: int = setting(64, at_least=1)
    """Held-out tasks for each domain that the stage trains, shared out over its efforts."""


class HeldOutProbe:
    """Samples and logs a few held-out tasks, at evenly spaced steps of a stage."""

    def __init__(
        self,
        config: ProbeConfig,
        prompts: PromptBuilder,
        cells: Sequence[Cell],
        generate: Generate,
        log: StageLog,
        steps: int,
    ) -> None:
        """`generate` must score the rollouts, by the judge where they need it."""
        self._prompts = prompts
        self._generate = generate
        self._log = log
        self._steps = steps
        self._times = config.times if cells else 0
        self._cells = cells
        self._count = config.tasks

    def __call__(self, step: int) -> None:
        """Probe the present weights, if one is due after this many steps."""
        if not is_due(step, self._steps, self._times):
            return
        rollouts = probe_rollouts(self._prompts, self._cells, "held_out", self._count)
        self._log.held_out(step, self._generate(rollouts))


def probe_rollouts(prompts: PromptBuilder, cells: Sequence[Cell], split: Split, count: int) -> list[Rollout]:
    """Make a rollout for each of `count` tasks in each domain, which are shared out over its efforts."""
    rollouts = []
    for domain in dict.fromkeys(domain for domain, _ in cells):
        tasks = prompts.tasks(domain, split, count)
        own_cells = [cell for cell in cells if cell[0] == domain]
        for index, cell in enumerate(own_cells):
            rollouts += prompts.for_evaluation(cell, tasks[index :: len(own_cells)])
    for group, rollout in enumerate(rollouts):
        rollout.group = group
    return rollouts
