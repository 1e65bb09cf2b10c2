"""The one training loop. Pretraining, SFT, RL and distillation differ only in their data source and algorithm."""

import time
from collections.abc import Callable

from ninefold.rl.rollout.manager import RolloutManager
from ninefold.rl.training.algorithm import Algorithm, DataSource, Item, TrainBatch
from ninefold.rl.training.learners.base import Learner
from ninefold.rl.training.learners.scoring import trained_tokens
from ninefold.rl.training.resumption import Resumption
from ninefold.rl.training.tracking import StageLog, over_updates, throughput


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
            metrics = data.describe(groups)
            with data.prefetching(step + 1):  # With a lag, the actors sample the next step's groups meanwhile.
                taken = time.perf_counter()
                batch = algorithm.build_batch(groups, step)  # Rewards, advantages, teachers' scores.
                learner.backward(batch.samples, algorithm.loss)
                learning = time.perf_counter() - taken
            waiting = time.perf_counter() - started - learning

        # Only now, so that a run which is stopped while it samples still has the weights that it samples under.
        updates = [_update(learner, batch)]
        for later in batch.later:  # With rl.epochs or rl.minibatches.
            learner.backward(later.samples, algorithm.loss)
            updates.append(_update(learner, later, same_step=True))
        rollouts.update_weights(learner.publish())

        metrics = over_updates(updates) | metrics
        metrics |= throughput(metrics, waiting, time.perf_counter() - started - waiting)
        log.step(step + 1, metrics)
        log.rollouts(step + 1, batch.graded)

    with resumption.save_point(learner.steps):
        probe(learner.steps)


def _update(learner: Learner, batch: TrainBatch, same_step: bool = False) -> dict[str, float]:
    return batch.metrics | learner.update(same_step) | {"trained_tokens": trained_tokens(batch.samples)}
