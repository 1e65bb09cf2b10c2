"""Multi-teacher on-policy distillation: the student samples, and its cell's teacher rewards each token."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ninefold.core import seeds
from ninefold.core.settings import known, setting
from ninefold.distill.teachers import Teachers, log_ratios
from ninefold.rl.algorithms.losses import LossConfig, policy_loss
from ninefold.rl.algorithms.metrics import describe
from ninefold.rl.algorithms.sft import epochs
from ninefold.rl.algorithms.workbench import Cell, Workbench
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy
from ninefold.rl.rollout.buffer import PartialConfig, RolloutBuffer
from ninefold.rl.rollout.types import Rollout, scored
from ninefold.rl.training.loop import TrainBatch
from ninefold.rl.training.optim.optimizers import OptimConfig


@dataclass
class MopdConfig:
    steps: int | None = setting(100, least=1)
    prompts: int = setting(36, least=1)
    samples: int = setting(4, least=1)
    temperature: float = setting(1.0, above=0)
    r_max: float = setting(5.0, above=0)
    partial: PartialConfig = field(default_factory=PartialConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)


def teach(rollouts: list[Rollout], student: Policy, teachers: Teachers, r_max: float, temperature: float) -> TrainBatch:
    """Rows whose advantages are the token rewards: clip(log teacher - log student, -r_max, r_max)."""
    rows: list[TrainingSample] = []
    metrics, kept = describe(rollouts), scored(rollouts)
    for cell in teachers.loaded_first((rollout.domain, rollout.effort) for rollout in kept):
        own = [row for r in kept if (r.domain, r.effort) == cell for row in r.rows()]
        if not own:
            continue
        gaps = log_ratios(student, teachers[cell], own, temperature)
        rows += [replace(row, advantages=gap.clamp(-r_max, r_max).tolist()) for row, gap in zip(own, gaps, strict=True)]
        name, flat = "-".join(cell), torch.cat(gaps)
        metrics[f"teacher/{name}/kl"] = -float(flat.mean())
        metrics[f"teacher/{name}/clip_rate"] = float((flat.abs() > r_max).float().mean())
    metrics["kl"] = fmean([value for name, value in metrics.items() if name.endswith("/kl")] or [0.0])
    return TrainBatch(rows, metrics, rollouts)


class Distillation:
    def __init__(self, bench: Workbench, config: MopdConfig, teachers: Teachers) -> None:
        self.loss = policy_loss(config.loss)
        self._bench, self._config, self._teachers = bench, config, teachers
        self._rng = seeds.stream(bench.seed, "mopd")
        tasks = {name: domain.source.draw(self._rng, "train") for name, domain in bench.domains.items()}
        weighted = [name for name, domain in bench.domains.items() for _ in range(domain.config.distill_weight)]
        domains = epochs(weighted, self._rng)
        self._prompts = bench.prompts(((name, next(tasks[name])) for name in domains), list(bench.efforts), self._rng)
        steps = known(config.steps)
        self._backlog = RolloutBuffer(config.partial, config.prompts, config.samples, steps, self._draw, bench.sample)

    def collect(self, step: int) -> list[Rollout]:
        return self._backlog.collect(step)

    def weigh(self, batch: list[Rollout]) -> TrainBatch:
        student = self._bench.policy
        lesson = teach(batch, student, self._teachers, self._config.r_max, self._config.temperature)
        return replace(lesson, metrics=lesson.metrics | self._backlog.describe(batch, student.version))

    def state_dict(self) -> dict[str, Any]:
        return self._backlog.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._backlog.load_state_dict(state)

    def _draw(self, number: int) -> list[Rollout]:
        return self._bench.group(next(self._prompts), number, self._rng, self._config.samples, self._config.temperature)


def run_mopd(
    bench: Workbench, config: MopdConfig, start: Path, experts: Mapping[Cell, Path], resident: int, folder: Path
) -> None:
    teachers = Teachers(experts, bench.policy.spec, bench.renderer, resident, bench.weights)
    learner = bench.learner(bench.weights(start), config.optim, known(config.steps), config.temperature)
    bench.train("mopd", learner, Distillation(bench, config, teachers), bench.cells, folder)
