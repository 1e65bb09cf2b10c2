"""From a run's domains to rollouts that are ready to sample."""

import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ninefold.core import seeds
from ninefold.core.settings import not_none
from ninefold.envs.sources import Split, distinct_tasks
from ninefold.envs.types import Task
from ninefold.harnesses.harness import Harness
from ninefold.harnesses.rotation import Rotation
from ninefold.rl.rollout.domains import Domain
from ninefold.rl.rollout.types import Rollout, TokenLimits

Cell = tuple[str, str]
"""A domain and an effort. The recipe trains one expert for each."""


class Prompt(NamedTuple):
    """What the rollouts of one group have in common."""

    cell: Cell
    task: Task
    harness: Harness


@dataclass(frozen=True)
class PromptBuilder:
    """Draws a run's tasks, and gives each a harness, an effort, token limits and a seed."""

    seed: int
    rotation: Rotation
    domains: Mapping[str, Domain]
    efforts: Mapping[str, str]
    """Each effort's message, from the highest down."""
    max_context: int

    @property
    def cells(self) -> list[Cell]:
        return list(itertools.product(self.domains, self.efforts))

    def tasks(self, domain: str, split: Split, count: int) -> list[Task]:
        """Return `count` distinct tasks of a split. A larger count extends the same list."""
        return distinct_tasks(
            self.domains[domain].source, seeds.stream(self.seed, "tasks", domain, split), split, count
        )

    def problems(self, domain: str, start: int) -> Iterator[Task]:
        """Yield, from `start`, the order in which RL meets a domain's tasks. Every row comes before any repeats."""
        order = self.domains[domain].source.draw(seeds.stream(self.seed, "problems", domain), "train")
        return itertools.islice(order, start, None)

    def at_each_effort(
        self, tasks: Iterable[tuple[str, Task]], efforts: Sequence[str], rng: random.Random
    ) -> Iterator[Prompt]:
        """Yield each (domain, task) at every effort in turn, under one harness, so that only the effort differs."""
        for domain, task in tasks:
            harness = self.rotation.draw(rng, task.env)
            for effort in efforts:
                yield Prompt((domain, effort), task, harness)

    def rollout(
        self, prompt: Prompt, group: int, seed: int, temperature: float = 1.0, budget: int | None = None
    ) -> Rollout:
        """Make one rollout that has not begun."""
        cell, task, harness = prompt
        name, effort = cell
        domain = self.domains[name]
        max_tokens, max_reply_tokens = domain.config.caps(task.env)
        limits = TokenLimits(not_none(max_tokens), self.max_context, domain.counts(task.env), max_reply_tokens, budget)
        return Rollout(task, harness, name, effort, self.efforts[effort], limits, group, seed, temperature)

    def group(
        self, prompt: Prompt, number: int, rng: random.Random, size: int, temperature: float, budget: int | None = None
    ) -> list[Rollout]:
        """Make `size` rollouts of one prompt, each with its own seed."""
        return [self.rollout(prompt, number, rng.getrandbits(63), temperature, budget) for _ in range(size)]

    def for_evaluation(
        self,
        cell: Cell,
        tasks: Sequence[Task],
        *,
        held_out_harness: bool = False,
        temperature: float = 1.0,
        samples: int = 1,
    ) -> list[Rollout]:
        """Make a group for each task. Every model and effort meets a task with the same harness and sampling noise."""
        rollouts = []
        for number, task in enumerate(tasks):
            rng = seeds.stream(self.seed, "exam", task.key)
            harness = self.rotation.draw(rng, task.env, held_out=held_out_harness)
            rollouts += self.group(Prompt(cell, task, harness), number, rng, samples, temperature)
        return rollouts
