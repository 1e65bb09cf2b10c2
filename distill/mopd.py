"""Multi-teacher on-policy distillation: the student samples, and its cell's teacher rewards each token."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean

import torch
from torch import Tensor

from ninefold.core import seeds
from ninefold.core.cursor import epochs
from ninefold.core.settings import not_none, setting
from ninefold.distill.served_teacher import TeacherServerConfig
from ninefold.distill.teachers import Teacher, log_ratios, teacher_scores
from ninefold.distill.top_k import top_k_kl, with_top_k
from ninefold.rl.algorithms.losses import LossConfig
from ninefold.rl.algorithms.metrics import rollout_metrics
from ninefold.rl.algorithms.objective import Objective, Samples
from ninefold.rl.algorithms.rewards import reward
from ninefold.rl.algorithms.snapshots import SnapshotConfig
from ninefold.rl.rollout.buffer import PartialConfig, RolloutBuffer, RolloutGenerator
from ninefold.rl.rollout.prompts import Cell, PromptBuilder
from ninefold.rl.rollout.types import Rollout, scored
from ninefold.rl.training.algorithm import Graded, TrainBatch
from ninefold.rl.training.optim.optimizers import OptimConfig


@dataclass
class MopdConfig:
    """Multi-teacher on-policy distillation, which merges the experts into one student."""

    teacher: str | None = None
    """A folder or hub model with the student's vocabulary, which [teaches](distillation.md) in place of the experts.
    With `mopd.vllm.url`, it is the server's name for the model."""
    vllm: TeacherServerConfig = field(default_factory=TeacherServerConfig)
    steps: int | None = setting(100, at_least=1)
    """Optimiser steps. With null, it follows the size of the data."""
    prompts: int = setting(36, at_least=1)
    """Prompts in each step, over all domains and efforts."""
    samples: int = setting(4, at_least=1)
    """Rollouts of each prompt."""
    temperature: float = setting(1.0, above=0)
    """The sampling temperature. Student and teachers divide their logits by it too."""
    r_max: float = setting(5.0, above=0)
    """With `top_k=0`: a token's reward, log teacher - log student, is clipped to plus or minus this."""
    top_k: int | None = setting(0, at_least=0)
    """Above 0, the loss is the reverse KL over the teacher's this many likeliest tokens, in place of the policy loss on
    the sampled token's reward. With null, it is 256, or the 20 that a vLLM server gives by default."""
    partial: PartialConfig = field(default_factory=PartialConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    snapshots: SnapshotConfig = field(default_factory=SnapshotConfig)


class Distillation:
    """The algorithm of distillation. A token's advantage is clip(log teacher - log student, -r_max, r_max)."""

    def __init__(self, config: MopdConfig, objective: Objective, teachers: Mapping[Cell, Teacher]) -> None:
        self._objective = replace(objective, term=top_k_kl) if config.top_k else objective
        self.loss = self._objective.loss
        self._config = config
        self._teachers = teachers

    def build_batch(self, rollouts: list[Rollout], step: int) -> TrainBatch:
        kept = scored(rollouts)
        by_cell: dict[Cell, list[int]] = defaultdict(list)
        for index, rollout in enumerate(kept):
            if rollout.sampled:
                by_cell[rollout.domain, rollout.effort].append(index)
        cells = sorted(by_cell)

        # Going back and forth, a step begins with the teachers that the step before left in memory.
        taught = {
            cell: self._taught(self._teachers[cell], [kept[index] for index in by_cell[cell]])
            for cell in (reversed(cells) if step % 2 else cells)
        }

        metrics = rollout_metrics(rollouts)
        sequences: dict[int, Samples] = {}
        kls = []
        for cell in cells:
            own_sequences, ratios = taught[cell]
            sequences.update(zip(by_cell[cell], own_sequences, strict=True))
            name = "-".join(cell)
            kls.append(-float(ratios.mean()))
            metrics[f"teacher/{name}/kl"] = kls[-1]
            metrics[f"teacher/{name}/clip_rate"] = float((ratios.abs() > self._config.r_max).float().mean())
        metrics["kl"] = fmean(kls or [0.0])

        graded = []
        for index, rollout in enumerate(kept):
            advantages = [value for sample in sequences.get(index, ()) for value in sample.advantages]
            graded.append(Graded(rollout, reward(rollout), fmean(advantages or [0.0])))
        batch = self._objective.batch(list(sequences.values()), kept, step)
        return replace(batch, metrics=metrics | batch.metrics, graded=graded)

    def _taught(self, teacher: Teacher, rollouts: list[Rollout]) -> tuple[list[Samples], Tensor]:
        """Return each rollout's samples with the teacher's scores, and all their tokens' log-ratios."""
        config = self._config
        student = self._objective.model
        sequences = [rollout.training_samples() for rollout in rollouts]
        samples = list(itertools.chain(*sequences))
        if config.top_k:
            scores = teacher_scores(student, teacher, samples, config.temperature, config.top_k)
            # The ratios are then only logged, which is not worth a pass of the student's.
            sampled = [torch.tensor(sample.sampling_logprobs) for sample in samples]
            ratios = [theirs.logprobs - own for theirs, own in zip(scores, sampled, strict=True)]
            samples = list(map(with_top_k, samples, scores))
        else:
            ratios = log_ratios(student, teacher, samples, config.temperature)
        rewarded = (
            replace(sample, advantages=ratio.clamp(-config.r_max, config.r_max).tolist())
            for sample, ratio in zip(samples, ratios, strict=True)
        )
        return [list(itertools.islice(rewarded, len(own))) for own in sequences], torch.cat(ratios)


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
