"""What the stages' builds have in common: training a model and saving it, or sampling from one."""

import functools
import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ninefold.core.disk import copy_partial
from ninefold.pipeline.cache.extension import growth_of
from ninefold.pipeline.cache.fingerprint import Fingerprint
from ninefold.pipeline.cache.folders import METRICS
from ninefold.pipeline.cache.stage_cache import copy_records
from ninefold.pipeline.graph import Growth, Shorter, StageJob
from ninefold.pipeline.plan import Plan
from ninefold.rl.algorithms.judging.tournament import with_judge
from ninefold.rl.algorithms.probe import HeldOutProbe
from ninefold.rl.algorithms.snapshots import SnapshotConfig, Snapshots
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.models.storage.store import ModelSource
from ninefold.rl.rollout.manager import Generate
from ninefold.rl.rollout.prompts import Cell
from ninefold.rl.rollout.records import SAMPLES, write_lines
from ninefold.rl.training.algorithm import Algorithm, DataSource, Item
from ninefold.rl.training.checkpoints import END, Checkpoints, read_state
from ninefold.rl.training.cost import Cost
from ninefold.rl.training.learners.base import Learner, LoadedModel
from ninefold.rl.training.loop import train
from ninefold.rl.training.optim.optimizers import OptimConfig, learning_rate
from ninefold.rl.training.resumption import Resumption
from ninefold.rl.training.rollout_cache import RolloutCache

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageTraining:
    """How one stage trains its model."""

    plan: Plan
    optim: OptimConfig
    steps: int
    probed: Sequence[Cell]
    """The cells that it is scored in as it goes."""
    snapshots: SnapshotConfig
    temperature: float = 1.0
    first_candidate: int = 1
    """The first step whose snapshot may be the best."""

    def growth(self, settings: Fingerprint, free_inputs: frozenset[str] = frozenset()) -> Growth | None:
        """Return what lets the stage go on from a shorter one. A baseline at matched cost has its own schedule."""
        return None if self.plan.config.match_cost else growth_of(self.steps, settings, free_inputs)

    def run(
        self,
        job: StageJob,
        start: ModelSource,
        data: DataSource[Item],
        algorithm_for: Callable[[Learner], Algorithm[Item]],
    ) -> None:
        """Train from `start`, or from where the job's shorter stage ended, and leave the model in the job's folder."""
        plan = self.plan
        config = plan.config
        prompts = plan.prompts
        shorter = job.shorter
        learner = job.backend.learner(
            shorter.weights if shorter else start, plan.spec, self.optim, self.steps, self.temperature
        )
        save = functools.partial(learner.save_model, plan.models)
        generate = with_judge(job.rollouts.generate, plan.judge)
        tracking = plan.tracker.stage(job.name, job.folder, config.rollout_log)
        with tracking as log, Checkpoints(config.checkpoint, job.folder) as checkpoints:
            probe = HeldOutProbe(config.probe, prompts, self.probed, generate, log, self.steps)
            snapshots = Snapshots(self.snapshots, job.folder, self.steps, save, prompts, self.probed, generate, log)

            def between_steps(step: int) -> None:
                probe(step)
                snapshots(step)

            inherit = functools.partial(self._inherit, job, shorter) if shorter else None
            resumption = Resumption(checkpoints, data, learner, log, inherit)
            train(data, algorithm_for(learner), learner, job.rollouts, resumption, log, between_steps)
            if config.checkpoint.extendable:
                resumption.save_end()
        write_lines(job.folder / SAMPLES, log.samples)
        Cost.of_steps(job.folder).save(job.folder)
        if self.snapshots.best:
            shutil.copytree(snapshots.best(self.first_candidate), job.model_folder)
        else:
            save(job.model_folder)

    def _inherit(self, job: StageJob, shorter: Shorter) -> tuple[Path, dict[str, Any]]:
        """Take over a shorter stage's records, and return its last state."""
        copy_records(shorter.folder, job.folder)
        if (shorter.folder / METRICS).exists():
            copy_partial(shorter.folder / METRICS, job.folder / METRICS).replace(job.folder / METRICS)
        _log.info("Going on from step %d to %d. %s", shorter.steps, self.steps, self._describe_schedule(shorter.steps))
        return shorter.folder / END, read_state(shorter.folder / END)

    def _describe_schedule(self, done: int) -> str:
        if not self.optim.decay_share:
            return "The learning rate does not depend on the number of steps, so it goes on as it was."
        before = learning_rate(self.optim, done - 1, done)
        after = learning_rate(self.optim, done, self.steps)
        return (
            f"The learning rate had decayed to {before:.3g}. It goes on from {after:.3g}, on the schedule of "
            f"{self.steps} steps, so the result is not that of {self.steps} steps at once."
        )


def load_for_sampling(plan: Plan, job: StageJob, source: ModelSource, spec: PolicySpec) -> tuple[LoadedModel, Generate]:
    """Load a model. Returns it, and a function that samples from it and keeps its batches for a resumed run."""
    model = job.backend.load(source, spec)
    job.rollouts.update_weights(model.publish())
    return model, RolloutCache(job.folder, plan.config.checkpoint.rollouts, job.rollouts.generate).generate
