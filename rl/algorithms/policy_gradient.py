"""Reinforcement learning under token budgets: of an expert on one cell, or of the joint baseline on them all."""

import itertools
import logging
import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from ninefold.core import seeds
from ninefold.core.settings import known, setting
from ninefold.envs.types import Task
from ninefold.rl.algorithms.budgets import Budgets
from ninefold.rl.algorithms.judging.tournament import judge_groups
from ninefold.rl.algorithms.losses import LossConfig, policy_loss
from ninefold.rl.algorithms.metrics import describe
from ninefold.rl.algorithms.rewards import advantages, training_rewards
from ninefold.rl.algorithms.sft import epochs
from ninefold.rl.algorithms.stalls import WINDOW, Stall, advice, stall_of
from ninefold.rl.algorithms.workbench import Cell, Workbench
from ninefold.rl.rollout.buffer import PartialConfig, RolloutBuffer
from ninefold.rl.rollout.domains import DomainConfig, multiplier
from ninefold.rl.rollout.types import Rollout, scored
from ninefold.rl.training.loop import TrainBatch
from ninefold.rl.training.optim.optimizers import OptimConfig

_log = logging.getLogger(__name__)


@dataclass
class RlConfig:
    prompts: int = setting(16, least=1)
    samples: int = setting(8, least=2)
    temperature: float = setting(1.0, above=0)
    budgets: bool | str = setting(True, among=(True, False, "caps"))
    """With false, the verifier alone gives rewards, and a cut-off reply scores 0. With `caps`, such a reply gets -1,
    and budgets are measured only to be reported."""
    partial: PartialConfig = field(default_factory=PartialConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    steps: int | None = setting(None, least=1)
    """For every expert, in place of its own."""


@dataclass
class JointConfig:
    steps: int | None = setting(None, least=1)
    """By default, as many as all the experts take together."""


class Problems(NamedTuple):
    """What one stage trains on in one domain."""

    tasks: Sequence[Task]
    budgets: Budgets | None
    in_order: bool = False
    """Whether the stage takes each of the tasks in turn. Otherwise they are a pool, which it shuffles and repeats."""


class PolicyGradient:
    def __init__(
        self, bench: Workbench, config: RlConfig, pools: Mapping[str, Problems], taus: Mapping[Cell, Sequence[float]]
    ) -> None:
        """`taus` has the cells to train, each with its budget multiplier at every step."""
        self.loss = policy_loss(config.loss)
        self._bench = bench
        self._config = config
        self._taus = taus
        self._rng, self._step = seeds.stream(bench.seed, "expert", *taus), 0
        tasks = {
            domain: itertools.cycle(pool.tasks) if pool.in_order else epochs(pool.tasks, self._rng)
            for domain, pool in pools.items()
        }
        drawn = ((domain, next(tasks[domain])) for domain in itertools.cycle(pools))
        self._prompts = bench.prompts(drawn, list(dict.fromkeys(effort for _, effort in taus)), self._rng)
        self._budgets = {domain: pool.budgets for domain, pool in pools.items() if pool.budgets}
        self._lengths = {key: length for own in self._budgets.values() for key, length in own.lengths.items()}
        self.steps = len(next(iter(taus.values())))
        steady = any(pool.in_order for pool in pools.values())
        self._backlog = RolloutBuffer(
            config.partial, config.prompts, config.samples, self.steps, self._draw, bench.sample, steady
        )
        self._recent: deque[dict[str, float]] = deque(maxlen=WINDOW)
        # A model that has learnt its tasks is no cause for alarm half-way through.
        self._told = {Stall.SOLVED}

    def collect(self, step: int) -> list[Rollout]:
        self._step = step
        return self._backlog.collect(step)

    def weigh(self, batch: list[Rollout]) -> TrainBatch:
        metrics = judge_groups(judge, batch, self._lengths) if (judge := self._bench.judge) else {}
        kept, metrics = scored(batch), metrics | describe(batch)
        normalize = self._config.loss.kind == "grpo"
        values = advantages(training_rewards(kept), [r.group for r in kept], normalize=normalize)
        # A group of equal rewards has no policy gradient, so it is not worth a backward pass.
        varied = {rollout.group for rollout, value in zip(kept, values, strict=True) if value}
        rows = [row for r, value in zip(kept, values, strict=True) if r.group in varied for row in r.rows(value)]
        self._warn_if_stalled(metrics)
        metrics |= self._backlog.describe(batch, self._bench.policy.version)
        return TrainBatch(rows, metrics | {"tau": fmean(taus[self._step] for taus in self._taus.values())}, batch)

    def state_dict(self) -> dict[str, Any]:
        return self._backlog.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._backlog.load_state_dict(state)

    def _draw(self, number: int) -> list[Rollout]:
        """A group keeps the budget that it began with, however long it is paused."""
        config, budget = self._config, None
        cell, task, harness = prompt = next(self._prompts)
        if config.budgets is True:
            budget = self._budgets[cell[0]].limit(task.key, harness.style, self._taus[cell][self._step])
        group = self._bench.group(prompt, number, self._rng, config.samples, config.temperature, budget)
        if config.budgets is False:
            for rollout in group:
                rollout.limits = replace(rollout.limits, overrun_reward=0.0)
        return group

    def _warn_if_stalled(self, metrics: dict[str, float]) -> None:
        self._recent.append(metrics)
        stall = stall_of(self._recent) if len(self._recent) == WINDOW else None
        if stall and stall not in self._told:
            self._told.add(stall)
            domain, effort = list(self._taus)[-1]
            _log.warning(
                "The last %d steps taught little: %s", WINDOW, advice(stall, self._bench.domains[domain], effort)
            )


def schedule(bench: Workbench, cell: Cell) -> list[float]:
    """The budget multiplier at each of the expert's steps."""
    domain, effort = cell
    experts, order = bench.domains[domain].config.experts, list(bench.efforts)
    previous = experts[order[max(order.index(effort) - 1, 0)]].tau
    return [multiplier(experts[effort], previous, step) for step in range(known(experts[effort].steps))]


def joint_steps(config: JointConfig, domains: Mapping[str, DomainConfig]) -> int:
    return config.steps or sum(known(expert.steps) for own in domains.values() for expert in own.experts.values())


def joint_problems(config: JointConfig, rl: RlConfig, domains: Mapping[str, DomainConfig]) -> int:
    """How many problems the joint stage draws from each domain. It sets each one at every effort."""
    cells = sum(len(domain.experts) for domain in domains.values())
    return math.ceil(joint_steps(config, domains) * rl.prompts / cells)


def joint_schedule(bench: Workbench, config: JointConfig) -> dict[Cell, list[float]]:
    """The experts' curriculum for one model: each effort follows its domain's chain as far as its own expert."""
    own = {cell: schedule(bench, cell) for cell in bench.cells}
    steps = joint_steps(config, {name: domain.config for name, domain in bench.domains.items()})
    taus = {}
    for domain in bench.domains:
        chain, end = [tau for effort in bench.efforts for tau in own[domain, effort]], 0
        for effort in bench.efforts:
            end += len(own[domain, effort])
            taus[domain, effort] = [
                chain[min(((step + 1) * len(chain) - 1) // steps, end - 1)] for step in range(steps)
            ]
    return taus


def run_reinforcement(
    bench: Workbench,
    config: RlConfig,
    stage: str,
    pools: Mapping[str, Problems],
    taus: Mapping[Cell, Sequence[float]],
    start: Path,
    folder: Path,
) -> None:
    course = PolicyGradient(bench, config, pools, taus)
    learner = bench.learner(bench.weights(start), config.optim, course.steps, config.temperature)
    bench.train(stage, learner, course, list(taus), folder)
