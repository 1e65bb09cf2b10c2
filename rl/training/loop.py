"""The one training loop. SFT, RL and distillation differ only in the course that they hand it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from ninefold.core import interrupts
from ninefold.core.errors import ServiceLost
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.rollout.types import Rollout
from ninefold.rl.training.checkpoints import Checkpoints
from ninefold.rl.training.learners.base import Learner, Loss
from ninefold.rl.training.tracking import StageLog

Batch = TypeVar("Batch")


@dataclass(frozen=True)
class TrainBatch:
    rows: Sequence[TrainingSample]
    metrics: dict[str, float] = field(default_factory=dict)
    rollouts: Sequence[Rollout] = ()


class Algorithm(Protocol[Batch]):
    loss: Loss

    def collect(self, step: int) -> Batch:
        """Where rows come from. Sampling first publishes the learner's latest weights to the actors."""

    def weigh(self, batch: Batch) -> TrainBatch:
        """How much each token counts."""

    def state_dict(self) -> dict[str, Any]:
        """Taken before every step, so it must be cheap, and later work must not change it."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def train(
    learner: Learner,
    course: Algorithm[Batch],
    probe: Callable[[], list[Rollout]],
    probes: int,
    log: StageLog,
    checkpoints: Checkpoints,
) -> None:
    """`probe` samples held-out tasks. It is called `probes` times, evenly spaced, the last after the last step."""
    first, steps = _resume(learner, course, log, checkpoints), learner.steps
    for step in log.progress(first, steps):
        state = {"step": step, "version": learner.policy.version, "course": course.state_dict(), "log": log.mark()}
        if first < step < steps and checkpoints.due(step):
            checkpoints.save(step, state, learner.save)
        try:
            interrupts.check()
            if step and step * probes // steps > (step - 1) * probes // steps:
                log.held_out(step, probe())
            if step == steps:
                break
            start = time.perf_counter()
            batch = course.collect(step)
            collected = time.perf_counter()
            lesson = course.weigh(batch)
        except (interrupts.Interrupted, ServiceLost):
            # The learner has not moved since `state` was taken.
            checkpoints.save(step, state, learner.save)
            raise
        metrics = lesson.metrics | learner.step(lesson.rows, course.loss)
        log.step(step + 1, metrics | _throughput(lesson, collected - start, time.perf_counter() - collected))


def _resume(learner: Learner, course: Algorithm[Any], log: StageLog, checkpoints: Checkpoints) -> int:
    if not (latest := checkpoints.latest()):
        log.rewind(0, [])
        return 0
    path, state = latest
    learner.load(path)
    learner.policy.version = state["version"]
    course.load_state_dict(state["course"])
    log.rewind(*state["log"])
    return int(state["step"])


def _throughput(lesson: TrainBatch, collecting: float, learning: float) -> dict[str, float]:
    sampled, trained = sum(r.sampled for r in lesson.rollouts), sum(len(row.trained) for row in lesson.rows)
    return {
        "sampled_tokens": sampled,
        "trained_tokens": trained,
        "seconds/collect": collecting,
        "seconds/learn": learning,
        "tokens_per_second": (sampled or trained) / (collecting + learning),
    }
