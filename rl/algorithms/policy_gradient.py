"""Reinforcement learning under token budgets: of an expert on one cell, or of the joint baseline on them all."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ninefold.core import seeds
from ninefold.core.cursor import epochs
from ninefold.core.settings import not_none, setting
from ninefold.envs.types import Task
from ninefold.rl.algorithms.advantages import AdvantageConfig, AdvantageRule
from ninefold.rl.algorithms.budgets import Budgets
from ninefold.rl.algorithms.curriculum import Curriculum, CurriculumConfig
from ninefold.rl.algorithms.judging.judge import Judge
from ninefold.rl.algorithms.judging.tournament import judge_groups
from ninefold.rl.algorithms.losses import LossConfig
from ninefold.rl.algorithms.metrics import length_metrics, rollout_metrics
from ninefold.rl.algorithms.objective import Objective
from ninefold.rl.algorithms.rewards import has_equal_rewards, training_rewards
from ninefold.rl.algorithms.snapshots import SnapshotConfig
from ninefold.rl.rollout.buffer import PartialConfig, Refill, RolloutBuffer, RolloutGenerator, in_groups
from ninefold.rl.rollout.domains import DomainConfig
from ninefold.rl.rollout.prompts import Cell, PromptBuilder
from ninefold.rl.rollout.types import Rollout, scored
from ninefold.rl.training.algorithm import Graded, TrainBatch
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
    advantage: AdvantageConfig = field(default_factory=AdvantageConfig)
    equal_groups: str | None = setting(None, choices=("drop", "keep", "refill"))
    """What becomes of a group whose rewards are all equal. `drop` leaves it out of the loss and its average, `keep`
    trains on it, and `refill` samples another in its place. With null, `rl.loss.kind` decides."""
    refills: int = setting(3, at_least=1)
    """For `refill`: the most extra batches in a step. Each has a new group for every equal one in the batch before."""
    epochs: int = setting(1, at_least=1)
    """Passes over each step's rollouts."""
    minibatches: int = setting(1, at_least=1)
    """Optimiser updates in each of those passes, each on its share of the rollouts."""
    curriculum: CurriculumConfig = field(default_factory=CurriculumConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    snapshots: SnapshotConfig = field(default_factory=SnapshotConfig)
    steps: int | None = setting(None, at_least=1)
    """Steps for every expert. With null, each takes its own `steps`."""

    @property
    def on_equal_groups(self) -> str:
        """`equal_groups`, worked out if it is null."""
        return self.equal_groups or self.loss.preset.equal_groups


@dataclass
class JointConfig:
    """The baseline that trains one model on every domain and effort at once."""

    steps: int | None = setting(None, at_least=1)
    """RL steps. With null, as many as all the experts take together."""


class Problems(NamedTuple):
    """What one stage trains on in one domain."""

    tasks: Iterable[Task]
    budgets: Budgets | None
    in_order: bool = False
    """Whether the stage takes each of the tasks in turn. Otherwise they are a pool, which it shuffles and repeats."""


class PolicyGradient:
    """The algorithm of RL. Each group's rewards become advantages, which weigh its tokens in the loss."""

    def __init__(
        self,
        config: RlConfig,
        objective: Objective,
        advantages: AdvantageRule,
        taus: Taus,
        problems: Mapping[str, Problems],
        judge: Judge | None = None,
        monitor: Callable[[dict[str, float]], None] | None = None,
    ) -> None:
        """`monitor` is shown each step's metrics."""
        self._objective = replace(objective, epochs=config.epochs, minibatches=config.minibatches)
        self.loss = objective.loss
        self._advantages = advantages
        self._keeps_equal_groups = config.on_equal_groups == "keep"
        self._taus = taus
        self._judge = judge
        self._monitor = monitor
        self._budgets = {domain: own.budgets for domain, own in problems.items() if own.budgets}
        self._reply_lengths: dict[str, float] = {}
        for budgets in self._budgets.values():
            self._reply_lengths |= budgets.lengths

    def build_batch(self, rollouts: list[Rollout], step: int) -> TrainBatch:
        metrics = judge_groups(self._judge, rollouts, self._reply_lengths) if self._judge else {}
        metrics |= rollout_metrics(rollouts) | length_metrics(rollouts, self._budgets)
        metrics["tau"] = fmean(taus[step] for taus in self._taus.values())
        if self._monitor:
            self._monitor(metrics)

        kept = scored(rollouts)
        graded = []
        sequences = []
        for group in in_groups(kept):
            rewards = training_rewards(group)
            advantages = self._advantages(group, rewards)
            # A group with no advantage has no policy gradient, so it is seldom worth a backward pass.
            is_trained = self._keeps_equal_groups or any(map(np.any, advantages))
            for rollout, reward, advantage in zip(group, rewards, advantages, strict=True):
                graded.append(Graded(rollout, reward, float(np.mean(advantage or 0.0))))
                if is_trained:
                    sequences.append(rollout.training_samples(advantage))
        batch = self._objective.batch(sequences, kept, step)
        return replace(batch, metrics=metrics | batch.metrics, graded=graded)


def budgeted_rollouts(
    config: RlConfig,
    prompts: PromptBuilder,
    generator: RolloutGenerator,
    problems: Mapping[str, Problems],
    taus: Taus,
    lag: int = 0,
    curriculum: Curriculum | None = None,
) -> RolloutBuffer:
    """Make RL's data source: groups that take the domains in turn, each under its problem's budget."""
    rng = seeds.stream(prompts.seed, "expert", *taus)
    tasks: dict[str, Iterator[Task]] = {
        domain: itertools.cycle(own.tasks) if own.in_order else epochs(list(own.tasks), rng)
        for domain, own in problems.items()
    }
    if curriculum:
        tasks = {domain: curriculum.chosen(own) for domain, own in tasks.items()}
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
        refill=Refill(has_equal_rewards, config.refills) if config.on_equal_groups == "refill" else None,
        curriculum=curriculum,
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
