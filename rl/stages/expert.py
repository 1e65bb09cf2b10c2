"""Reinforcement learning of one expert: one domain, at one effort, under a token budget."""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from ninefold import seeds
from ninefold.envs.types import Task
from ninefold.rl.budgets import Budgets
from ninefold.rl.domain import multiplier
from ninefold.rl.judging.tournament import rank
from ninefold.rl.learner.losses import LossConfig, policy_loss
from ninefold.rl.learner.optim import OptimConfig
from ninefold.rl.loop import Lesson
from ninefold.rl.metrics import describe
from ninefold.rl.rewards import advantages, judged, reward
from ninefold.rl.rollout.partial import Backlog, PartialConfig
from ninefold.rl.rollout.types import Rollout
from ninefold.rl.stages.sft import epochs
from ninefold.rl.stages.workbench import Cell, Workbench
from ninefold.settings import setting

_log = logging.getLogger(__name__)
_STARVED_STEPS = 5
_STARVED_SHARE = 0.8


@dataclass
class RlConfig:
    prompts: int = setting(16, least=1)
    samples: int = setting(8, least=2)
    temperature: float = setting(1.0, above=0)
    partial: PartialConfig = field(default_factory=PartialConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)


class Reinforcement:
    def __init__(
        self,
        bench: Workbench,
        config: RlConfig,
        cell: Cell,
        tasks: Sequence[Task],
        budgets: Budgets,
        taus: Sequence[float],
    ) -> None:
        self.loss = policy_loss(config.loss)
        self._bench, self._config, self._cell, self._budgets, self._taus = bench, config, cell, budgets, taus
        self._rng = seeds.stream(bench.seed, "expert", cell)
        self._tasks = epochs(tasks, self._rng)
        self._tau = taus[0]
        self._backlog = Backlog(config.partial, config.prompts, config.samples, len(taus), self._draw, bench.sample)
        self._starved: deque[float] = deque(maxlen=_STARVED_STEPS)

    def collect(self, step: int) -> list[Rollout]:
        self._tau = self._taus[step]
        return self._backlog.collect(step)

    def weigh(self, batch: list[Rollout]) -> Lesson:
        metrics = rank(judge, batch, self._budgets.lengths) if (judge := self._bench.judge) else {}
        kept, metrics = judged(batch), metrics | describe(batch)
        normalize = self._config.loss.kind == "grpo"
        values = advantages([reward(r) for r in kept], [r.group for r in kept], normalize=normalize)
        # A group of equal rewards has no policy gradient, so it is not worth a backward pass.
        varied = {rollout.group for rollout, value in zip(kept, values, strict=True) if value}
        rows = [row for r, value in zip(kept, values, strict=True) if r.group in varied for row in r.rows(value)]
        self._warn_if_starved(metrics.get("groups_all_over_budget", 0.0))
        metrics |= self._backlog.describe(batch, self._bench.policy.version)
        return Lesson(rows, metrics | {"tau": self._tau}, batch)

    def state_dict(self) -> dict[str, Any]:
        return self._backlog.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._backlog.load_state_dict(state)

    def _draw(self, group: int) -> list[Rollout]:
        """A group keeps the budget that it began with, however long it is paused."""
        bench, config, rng = self._bench, self._config, self._rng
        task, harness = next(self._tasks), bench.rotation.draw(rng)
        budget = self._budgets.limit(task.key, harness.style, self._tau)
        return [
            bench.rollout(self._cell, task, harness, group, rng.getrandbits(63), config.temperature, budget)
            for _ in range(config.samples)
        ]

    def _warn_if_starved(self, share: float) -> None:
        self._starved.append(share)
        if len(self._starved) == _STARVED_STEPS and fmean(self._starved) > _STARVED_SHARE:
            _log.warning(
                "For %d steps, %.0f%% of groups were wholly over budget and taught nothing. "
                "Raise domains.%s.experts.%s.tau.",
                _STARVED_STEPS,
                100 * fmean(self._starved),
                *self._cell,
            )
            self._starved.clear()


def schedule(bench: Workbench, cell: Cell) -> list[float]:
    """The budget multiplier at each of the expert's steps."""
    domain, effort = cell
    experts, order = bench.domains[domain].config.experts, list(bench.efforts)
    previous = experts[order[max(order.index(effort) - 1, 0)]].tau
    return [multiplier(experts[effort], previous, step) for step in range(experts[effort].steps)]


def run_expert(
    bench: Workbench, config: RlConfig, cell: Cell, tasks: Sequence[Task], budgets: Budgets, start: Path, folder: Path
) -> None:
    taus = schedule(bench, cell)
    learner = bench.learner(bench.weights(start), config.optim, len(taus), config.temperature)
    bench.train(
        "-".join(("expert", *cell)), learner, Reinforcement(bench, config, cell, tasks, budgets, taus), [cell], folder
    )
