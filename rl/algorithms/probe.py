"""Held-out scores during training. They are logged, and steer nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

from ninefold.core.settings import setting
from ninefold.envs.types import Task
from ninefold.rl.rollout.manager import Generate
from ninefold.rl.rollout.prompts import Cell, PromptBuilder
from ninefold.rl.training.tracking import StageLog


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
        self._tasks: dict[Cell, list[Task]] = {}
        for domain in dict.fromkeys(domain for domain, _ in cells):
            tasks = prompts.tasks(domain, "held_out", config.tasks)
            own_cells = [cell for cell in cells if cell[0] == domain]
            for index, cell in enumerate(own_cells):
                self._tasks[cell] = tasks[index :: len(own_cells)]

    def __call__(self, step: int) -> None:
        """Probe the present weights, if one is due after this many steps."""
        if step == 0 or self._probes_by(step) == self._probes_by(step - 1):
            return
        rollouts = []
        for cell, tasks in self._tasks.items():
            rollouts += self._prompts.for_evaluation(cell, tasks)
        for group, rollout in enumerate(rollouts):
            rollout.group = group
        self._log.held_out(step, self._generate(rollouts))

    def _probes_by(self, step: int) -> int:
        return step * self._times // self._steps
