"""The one training loop. SFT, RL and distillation differ only in the course that they hand it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from ninefold.rl.learner.learner import Learner
from ninefold.rl.learner.losses import Loss
from ninefold.rl.policy.packing import Row
from ninefold.rl.rollout.types import Rollout
from ninefold.rl.tracking import StageLog

Batch = TypeVar("Batch")


@dataclass(frozen=True)
class Lesson:
    rows: Sequence[Row]
    metrics: dict[str, float] = field(default_factory=dict)
    rollouts: Sequence[Rollout] = ()


class Course(Protocol[Batch]):
    loss: Loss

    def collect(self, step: int) -> Batch:
        """Where rows come from. Sampling first publishes the learner's latest weights to the actors."""

    def weigh(self, batch: Batch) -> Lesson:
        """How much each token counts."""


def train(
    learner: Learner, course: Course[Batch], probe: Callable[[], list[Rollout]], probes: int, log: StageLog
) -> None:
    """`probe` samples held-out tasks. It is called `probes` times, evenly spaced, the last after the last step."""
    for step in log.progress(range(learner.steps)):
        start = time.perf_counter()
        batch = course.collect(step)
        collected = time.perf_counter()
        lesson = course.weigh(batch)
        metrics = lesson.metrics | learner.step(lesson.rows, course.loss)
        log.step(step + 1, metrics | _throughput(lesson, collected - start, time.perf_counter() - collected))
        if (step + 1) * probes // learner.steps > step * probes // learner.steps:
            log.held_out(step + 1, probe())


def _throughput(lesson: Lesson, collecting: float, learning: float) -> dict[str, float]:
    tokens = sum(rollout.sampled for rollout in lesson.rollouts) or sum(len(row.trained) for row in lesson.rows)
    return {
        "seconds/collect": collecting,
        "seconds/learn": learning,
        "tokens_per_second": tokens / (collecting + learning),
    }
