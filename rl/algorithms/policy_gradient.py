"""Reinforcement learning under token budgets: of an expert on one cell, or of the joint baseline on them all."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

from ninefold.core import seeds
from ninefold.core.cursor import epochs
from ninefold.core.settings import not_none, setting
from ninefold.envs.types import Task
from ninefold.rl.algorithms.budgets import Budgets
from ninefold.rl.algorithms.judging.judge import Judge
from ninefold.rl.algorithms.judging.tournament import judge_groups
from ninefold.rl.algorithms.losses import LossConfig, policy_loss
from ninefold.rl.algorithms.metrics import rollout_metrics
from ninefold.rl.algorithms.rewards import advantages, training_rewards
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.rollout.buffer import PartialConfig, RolloutBuffer, RolloutGenerator
from ninefold.rl.rollout.domains import DomainConfig
from ninefold.rl.rollout.prompts import Cell, PromptBuilder
from ninefold.rl.rollout.types import Rollout, scored
from ninefold.rl.training.algorithm import TrainBatch
from ninefold.rl.training.optim.optimizers import OptimConfig

Taus = Mapping[Cell, Sequence[float]]
"""The cells that a stage trains, each with its budget multiplier at every step."""


@dataclass
class RlConfig:
    """Reinforcement learning, for every expert and for the joint baseline."""

    prompts: int = setting(16, at_least=1)
    """Prompts in each step. Each is sampled as one group."""
    samples: int = setting(8, at_least=2)
    """Rollouts in each group. Advantages are relative to the group's mean reward."""
    temperature: float = setting(1.0, above=0)
    """The sampling temperature. The learner divides its logits by it too."""
    budgets: bool | str = setting(True, choices=(True, False, "caps"))
    """With true, a rollout over its token budget gets -1. With false, the verifier alone gives rewards, and a cut-off
    reply scores 0. With `caps`, a cut-off reply gets -1, and budgets are measured only to be reported."""
    partial: PartialConfig = field(default_factory=PartialConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    steps: int | None = setting(None, at_least=1)
    """Steps for every expert. With null, each takes its own `steps`."""


@dataclass
class JointConfig:
    """The baseline that trains one model on every domain and effort at once."""

    steps: int | None = setting(None, at_least=1)
    """RL steps. With null, as many as all the experts take together."""


class Problems(NamedTuple):
    """What one stage trains on in one domain."""

    tasks: Sequence[Task]
    budgets: Budgets | None
    in_order: bool = False
    """Whether the stage takes each of the tasks in turn. Otherwise they are a pool, which it shuffles and repeats."""


class PolicyGradient:
    """The algorithm of RL. Every token of a rollout gets the rollout's reward, less its group's mean."""

    def __init__(
        self,
        config: LossConfig,
        taus: Taus,
        problems: Mapping[str, Problems],
        judge: Judge | None = None,
        monitor: Callable[[dict[str, float]], None] | None = None,
    ) -> None:
        """`monitor` is shown each step's metrics."""
        self.loss = policy_loss(config)
        self._normalize = config.kind == "grpo"
        self._taus = taus
        self._judge = judge
        self._monitor = monitor
        self._reply_lengths: dict[str, float] = {}
        for own in problems.values():
            if own.budgets:
                self._reply_lengths |= own.budgets.lengths

    def build_batch(self, rollouts: list[Rollout], step: int) -> TrainBatch:
        metrics = judge_groups(self._judge, rollouts, self._reply_lengths) if self._judge else {}
        metrics |= rollout_metrics(rollouts)
        metrics["tau"] = fmean(taus[step] for taus in self._taus.values())
        if self._monitor:
            self._monitor(metrics)

        kept = scored(rollouts)
        groups = [rollout.group for rollout in kept]
        values = advantages(training_rewards(kept), groups, normalize=self._normalize)
        # A group of equal rewards has no policy gradient, so it is not worth a backward pass.
        varied = {group for group, advantage in zip(groups, values, strict=True) if advantage}
        samples: list[TrainingSample] = []
        for rollout, advantage in zip(kept, values, strict=True):
            if rollout.group in varied:
                samples += rollout.training_samples(advantage)
        return TrainBatch(samples, metrics)


def budgeted_rollouts(
    config: RlConfig,
    prompts: PromptBuilder,
    generator: RolloutGenerator,
    problems: Mapping[str, Problems],
    taus: Taus,
    lag: int = 0,
) -> RolloutBuffer:
    """Make RL's data source: groups that take the domains in turn, each under its problem's budget."""
    rng = seeds.stream(prompts.seed, "expert", *taus)
    tasks: dict[str, Iterator[Task]] = {
        domain: itertools.cycle(own.tasks) if own.in_order else epochs(own.tasks, rng)
        for domain, own in problems.items()
    }
    in_turn = ((domain, next(tasks[domain])) for domain in itertools.cycle(problems))
    efforts = list(dict.fromkeys(effort for _, effort in taus))
    upcoming = prompts.at_each_effort(in_turn, efforts, rng)

    def draw(number: int, step: int) -> list[Rollout]:
        """A group keeps the budget that it began with, however long it is paused."""
        prompt = next(upcoming)
        budget = None
        if config.budgets is True:
            budgets = problems[prompt.cell[0]].budgets
            assert budgets is not None
            budget = budgets.limit(prompt.task.key, prompt.harness.style, taus[prompt.cell][step])
        group = prompts.group(prompt, number, rng, config.samples, config.temperature, budget)
        if config.budgets is False:
            for rollout in group:
                rollout.limits = replace(rollout.limits, overrun_reward=0.0)
        return group

    return RolloutBuffer(
        config.partial,
        generator,
        draw,
        prompts=config.prompts,
        samples=config.samples,
        steps=steps_of(taus),
        steady=any(own.in_order for own in problems.values()),
        lag=lag,
    )


def steps_of(taus: Taus) -> int:
    """Return how many steps a stage with this schedule takes."""
    return len(next(iter(taus.values())))


def joint_steps(config: JointConfig, domains: Mapping[str, DomainConfig]) -> int:
    """Return how many steps the joint stage takes."""
    return config.steps or sum(not_none(expert.steps) for own in domains.values() for expert in own.experts.values())


def joint_problems(config: JointConfig, rl: RlConfig, domains: Mapping[str, DomainConfig]) -> int:
    """Return how many problems the joint stage draws from each domain. It sets each one at every effort."""
    cells = sum(len(domain.experts) for domain in domains.values())
    return math.ceil(joint_steps(config, domains) * rl.prompts / cells)
