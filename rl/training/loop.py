"""The one training loop. Pretraining, SFT, RL and distillation differ only in their data source and algorithm."""

import time
from collections.abc import Callable

from ninefold.rl.rollout.manager import RolloutManager
from ninefold.rl.training.algorithm import Algorithm, DataSource, Item
from ninefold.rl.training.learners.base import Learner
from ninefold.rl.training.resumption import Resumption
from ninefold.rl.training.tracking import StageLog, throughput


def train(
    data: DataSource[Item],
    algorithm: Algorithm[Item],
    learner: Learner,
    rollouts: RolloutManager,
    resumption: Resumption,
    log: StageLog,
    probe: Callable[[int], None],
) -> None:
    """Train for `learner.steps` steps, from the latest checkpoint. `probe` may log held-out scores between steps."""
    first_step = resumption.restore()
    rollouts.update_weights(learner.publish())

    for step in log.progress(first_step, learner.steps):
        with resumption.save_point(step):
            probe(step)
            started = time.perf_counter()
            groups = data.take(step)  # For RL: whole groups, sampled under recent weights.
            taken = time.perf_counter()
            batch = algorithm.build_batch(groups, step)  # Rewards, advantages, teachers' scores.

        metrics = batch.metrics | data.describe(groups)
        metrics |= learner.step(batch.samples, algorithm.loss)
        rollouts.update_weights(learner.publish())

        metrics |= throughput(metrics, batch.samples, taken - started, time.perf_counter() - taken)
        log.step(step + 1, metrics)

    with resumption.save_point(learner.steps):
        probe(learner.steps)
