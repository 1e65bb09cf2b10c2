"""Multi-teacher on-policy distillation: the student samples, and its cell's teacher rewards each token."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

import torch

from ninefold.core import seeds
from ninefold.core.cursor import epochs
from ninefold.core.settings import not_none, setting
from ninefold.distill.teachers import log_ratios
from ninefold.rl.algorithms.losses import LossConfig, policy_loss
from ninefold.rl.algorithms.metrics import rollout_metrics
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.rollout.buffer import PartialConfig, RolloutBuffer, RolloutGenerator
from ninefold.rl.rollout.prompts import Cell, PromptBuilder
from ninefold.rl.rollout.types import Rollout, scored
from ninefold.rl.training.algorithm import TrainBatch
from ninefold.rl.training.learners.base import LoadedModel
from ninefold.rl.training.optim.optimizers import OptimConfig


@dataclass
class MopdConfig:
    """Multi-teacher on-policy distillation, which merges the experts into one student."""

    steps: int | None = setting(100, at_least=1)
    """Optimiser steps. With null, it follows the size of the data."""
    prompts: int = setting(36, at_least=1)
    """Prompts in each step, over all domains and efforts."""
    samples: int = setting(4, at_least=1)
    """Rollouts of each prompt."""
    temperature: float = setting(1.0, above=0)
    """The sampling temperature. Student and teachers divide their logits by it too."""
    r_max: float = setting(5.0, above=0)
    """A token's reward, log teacher - log student, is clipped to plus or minus this."""
    partial: PartialConfig = field(default_factory=PartialConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)


class Distillation:
    """The algorithm of distillation. A token's advantage is clip(log teacher - log student, -r_max, r_max)."""

    def __init__(self, config: MopdConfig, student: LoadedModel, teachers: Mapping[Cell, Path]) -> None:
        self.loss = policy_loss(config.loss)
        self._config = config
        self._student = student
        self._teachers = teachers

    def build_batch(self, rollouts: list[Rollout], step: int) -> TrainBatch:
        r_max = self._config.r_max
        by_cell: dict[Cell, list[TrainingSample]] = defaultdict(list)
        for rollout in scored(rollouts):
            by_cell[rollout.domain, rollout.effort] += rollout.training_samples()
        cells = sorted(cell for cell, own in by_cell.items() if own)

        # Going back and forth, a step begins with the teachers that the step before left in memory.
        ratios = {
            cell: log_ratios(self._student, self._teachers[cell], by_cell[cell], self._config.temperature)
            for cell in (reversed(cells) if step % 2 else cells)
        }

        samples = []
        metrics = rollout_metrics(rollouts)
        kls = []
        for cell in cells:
            for sample, ratio in zip(by_cell[cell], ratios[cell], strict=True):
                samples.append(replace(sample, advantages=ratio.clamp(-r_max, r_max).tolist()))
            name = "-".join(cell)
            flat = torch.cat(ratios[cell])
            kls.append(-float(flat.mean()))
            metrics[f"teacher/{name}/kl"] = kls[-1]
            metrics[f"teacher/{name}/clip_rate"] = float((flat.abs() > r_max).float().mean())
        metrics["kl"] = fmean(kls or [0.0])
        return TrainBatch(samples, metrics)


def student_rollouts(
    config: MopdConfig, prompts: PromptBuilder, generator: RolloutGenerator, lag: int = 0
) -> RolloutBuffer:
    """Make distillation's data source: groups from every cell, with each domain as often as its `distill_weight`."""
    rng = seeds.stream(prompts.seed, "mopd")
    tasks = {name: domain.source.draw(rng, "train") for name, domain in prompts.domains.items()}
    weighted = [name for name, domain in prompts.domains.items() for _ in range(domain.config.distill_weight)]
    drawn = ((name, next(tasks[name])) for name in epochs(weighted, rng))
    upcoming = prompts.at_each_effort(drawn, list(prompts.efforts), rng)

    def draw(number: int, step: int) -> list[Rollout]:
        return prompts.group(next(upcoming), number, rng, config.samples, config.temperature)

    return RolloutBuffer(
        config.partial,
        generator,
        draw,
        prompts=config.prompts,
        samples=config.samples,
        steps=not_none(config.steps),
        lag=lag,
    )
