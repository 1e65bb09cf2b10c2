"""What the stages' builds have in common: training a model and saving it, or sampling from one."""

from collections.abc import Sequence

from ninefold.pipeline.graph import StageJob
from ninefold.pipeline.plan import Plan
from ninefold.rl.algorithms.judging.tournament import with_judge
from ninefold.rl.algorithms.probe import HeldOutProbe
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.models.storage.store import ModelSource
from ninefold.rl.rollout.manager import Generate
from ninefold.rl.rollout.prompts import Cell
from ninefold.rl.rollout.records import SAMPLES, write_lines
from ninefold.rl.training.algorithm import Algorithm, DataSource, Item
from ninefold.rl.training.checkpoints import Checkpoints
from ninefold.rl.training.cost import Cost
from ninefold.rl.training.learners.base import Learner, LoadedModel
from ninefold.rl.training.loop import train
from ninefold.rl.training.resumption import Resumption
from ninefold.rl.training.rollout_cache import RolloutCache


def train_and_save(
    plan: Plan,
    job: StageJob,
    data: DataSource[Item],
    algorithm: Algorithm[Item],
    learner: Learner,
    probed: Sequence[Cell],
) -> None:
    """Run the training loop, with held-out scores for the `probed` cells, and leave the model in the job's folder."""
    config = plan.config
    with plan.tracker.stage(job.name, job.folder) as log, Checkpoints(config.checkpoint, job.folder) as checkpoints:
        generate = with_judge(job.rollouts.generate, plan.judge)
        probe = HeldOutProbe(config.probe, plan.prompts, probed, generate, log, learner.steps)
        resumption = Resumption(checkpoints, data, learner, log)
        train(data, algorithm, learner, job.rollouts, resumption, log, probe)
    write_lines(job.folder / SAMPLES, log.samples)
    Cost.of_steps(job.folder).save(job.folder)
    learner.save_model(plan.models, job.model_folder)


def load_for_sampling(plan: Plan, job: StageJob, source: ModelSource, spec: PolicySpec) -> tuple[LoadedModel, Generate]:
    """Load a model. Returns it, and a function that samples from it and keeps its batches for a resumed run."""
    model = job.backend.load(source, spec)
    job.rollouts.update_weights(model.publish())
    return model, RolloutCache(job.folder, plan.config.checkpoint.rollouts, job.rollouts.generate).generate
