"""What every stage works with: the policy, the actors, the domains and the harnesses."""

import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ninefold.core import seeds
from ninefold.core.settings import known, setting
from ninefold.envs.sources import Split, distinct
from ninefold.envs.types import Task
from ninefold.harnesses.harness import Harness
from ninefold.harnesses.rotation import Rotation
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.algorithms.judging.judge import Judge
from ninefold.rl.algorithms.judging.tournament import judge_each
from ninefold.rl.models.checkpoint import load_weights, save_checkpoint
from ninefold.rl.models.lora import ADAPTER, Lora
from ninefold.rl.models.policy import Policy, Weights
from ninefold.rl.rollout.buffer import PauseCondition
from ninefold.rl.rollout.domains import Domain
from ninefold.rl.rollout.manager import RolloutManager
from ninefold.rl.rollout.records import SAMPLES, write_lines
from ninefold.rl.rollout.types import Rollout, TokenLimits
from ninefold.rl.training.checkpoints import CheckpointConfig, Checkpoints, RolloutCache
from ninefold.rl.training.cost import Cost
from ninefold.rl.training.learners.base import Learner
from ninefold.rl.training.learners.local import LocalLearner
from ninefold.rl.training.learners.sharded import LearnerGroup, ShardedLearner
from ninefold.rl.training.loop import Algorithm, train
from ninefold.rl.training.optim.optimizers import OptimConfig
from ninefold.rl.training.tracking import Tracker

Cell = tuple[str, str]
"""A domain and an effort."""
Prompt = tuple[Cell, Task, Harness]


@dataclass
class ProbeConfig:
    """Held-out scores during training. They are logged, and steer nothing."""

    times: int = setting(4, least=0)
    tasks: int = setting(64, least=1)
    """For each domain that a stage trains."""


@dataclass(frozen=True)
class Workbench:
    seed: int
    policy: Policy
    renderer: Renderer
    pool: RolloutManager
    rotation: Rotation
    domains: Mapping[str, Domain]
    efforts: Mapping[str, str]
    """Each effort's message, from the highest down."""
    max_context: int
    probe: ProbeConfig
    tracker: Tracker
    judge: Judge | None = None
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    lora: Lora | None = None
    team: LearnerGroup | None = None
    batches: RolloutCache | None = None

    @property
    def cells(self) -> list[Cell]:
        return list(itertools.product(self.domains, self.efforts))

    def tasks(self, domain: str, split: Split, count: int) -> list[Task]:
        """The same on every call; a larger count only adds to the list."""
        return distinct(self.domains[domain].source, seeds.stream(self.seed, "tasks", domain, split), split, count)

    def problems(self, domain: str, span: range) -> list[Task]:
        """A stretch of the order in which RL meets a domain's tasks. No row comes twice before all have come once."""
        order = self.domains[domain].source.draw(seeds.stream(self.seed, "problems", domain), "train")
        return list(itertools.islice(order, span.start, span.stop))

    def rollout(
        self,
        cell: Cell,
        task: Task,
        harness: Harness,
        group: int,
        seed: int,
        temperature: float = 1.0,
        budget: int | None = None,
    ) -> Rollout:
        domain, effort = cell
        max_tokens, max_reply_tokens = self.domains[domain].config.caps(task.env)
        counts = self.domains[domain].counts(task.env)
        limits = TokenLimits(known(max_tokens), self.max_context, counts, max_reply_tokens, budget)
        return Rollout(task, harness, domain, effort, self.efforts[effort], limits, group, seed, temperature)

    def prompts(
        self, tasks: Iterable[tuple[str, Task]], efforts: Sequence[str], rng: random.Random
    ) -> Iterator[Prompt]:
        """Each task comes with its domain, and is set at every effort in turn, so that only the effort differs."""
        for domain, task in tasks:
            harness = self.rotation.draw(rng)
            yield from (((domain, effort), task, harness) for effort in efforts)

    def group(
        self, prompt: Prompt, number: int, rng: random.Random, size: int, temperature: float, budget: int | None = None
    ) -> list[Rollout]:
        return [self.rollout(*prompt, number, rng.getrandbits(63), temperature, budget) for _ in range(size)]

    def sample(self, rollouts: Sequence[Rollout], quota: PauseCondition | None = None) -> list[Rollout]:
        if self.batches:
            return self.batches.play(rollouts, lambda batch: self.pool.run(self.policy, batch))
        return self.pool.run(self.policy, rollouts, quota)

    def saving(self, stage: Path) -> "Workbench":
        """For a stage that only samples: what it has sampled outlasts an interruption."""
        return replace(self, batches=RolloutCache(stage, self.checkpoint.rollouts))

    def weights(self, model: Path) -> Weights:
        return self.lora.load(model) if self.lora and (model / ADAPTER).exists() else load_weights(model)

    def learner(self, start: Weights, config: OptimConfig, steps: int, temperature: float = 1.0) -> Learner:
        if self.team:
            if not self.team.started:
                # Actors that came first may have filled some GPUs, and left a rank with no room.
                self.pool.shutdown()
            return ShardedLearner(self.team, self.policy, start, config, steps, temperature)
        return LocalLearner(self.policy, start, config, steps, temperature)

    def shutdown(self) -> None:
        """Give back the actors and the ranks. They start again when they are next needed."""
        self.pool.shutdown()
        if self.team:
            self.team.shutdown()

    def assess(self, rollouts: Sequence[Rollout]) -> list[Rollout]:
        """Sample to the end, and have the judge score those that their verifier leaves to it."""
        played = self.sample(rollouts)
        if self.judge:
            judge_each(self.judge, played)
        return played

    def exam(
        self,
        cell: Cell,
        tasks: Sequence[Task],
        *,
        held_out_harness: bool = False,
        temperature: float = 1.0,
        samples: int = 1,
    ) -> list[Rollout]:
        """The rollouts to play. Every model and effort meets a task with the same harness and noise."""
        rollouts = []
        for number, task in enumerate(tasks):
            rng = seeds.stream(self.seed, "exam", task.key)
            harness = self.rotation.draw(rng, held_out=held_out_harness)
            rollouts += self.group((cell, task, harness), number, rng, samples, temperature)
        return rollouts

    def train(self, stage: str, learner: Learner, course: Algorithm[Any], cells: Sequence[Cell], folder: Path) -> None:
        """Run the loop, probing `cells` as it goes, and leave the model in `folder`."""
        shares: dict[Cell, list[Task]] = {}
        for domain in dict.fromkeys(domain for domain, _ in cells):
            own, tasks = [cell for cell in cells if cell[0] == domain], self.tasks(domain, "held_out", self.probe.tasks)
            shares |= {cell: tasks[index :: len(own)] for index, cell in enumerate(own)}

        def probe() -> list[Rollout]:
            rollouts = [rollout for cell, tasks in shares.items() for rollout in self.exam(cell, tasks)]
            for group, rollout in enumerate(rollouts):
                rollout.group = group
            return self.assess(rollouts)

        with self.tracker.stage(stage, folder) as log:
            train(learner, course, probe, self.probe.times if cells else 0, log, Checkpoints(self.checkpoint, folder))
        write_lines(folder / SAMPLES, log.samples)
        Cost.of_steps(folder).save(folder)
        if self.lora:
            self.lora.save(folder / "model", learner.weights)
        else:
            save_checkpoint(folder / "model", self.policy.spec.config, learner.weights, self.renderer)
