"""The stages that merge the experts into one student: trajectories, the warm-up and distillation, or averaging."""

import functools
from collections.abc import Iterable, Sequence

from ninefold.core.settings import not_none
from ninefold.distill.average import save_average
from ninefold.distill.mopd import Distillation, student_rollouts
from ninefold.distill.warmup import kept_trajectories, trajectory_rollouts, warmup_data
from ninefold.pipeline.cache.fingerprint import Fingerprint, section_entries, value_entries
from ninefold.pipeline.cache.fingerprint_parts import Fingerprints
from ninefold.pipeline.graph import Stage, StageJob
from ninefold.pipeline.plan import Plan
from ninefold.pipeline.stages.common import StageTraining, load_for_sampling
from ninefold.pipeline.stages.teachers import Teachers
from ninefold.rl.algorithms.objective import Objective
from ninefold.rl.algorithms.sft import SFT
from ninefold.rl.rollout.prompts import Cell
from ninefold.rl.rollout.records import read_trajectories, write_trajectories
from ninefold.rl.training.cost import Cost
from ninefold.rl.training.learners.base import Learner


def trajectories_stage(plan: Plan, parts: Fingerprints, cell: Cell, teachers: Teachers) -> Stage:
    """Episodes that one cell's teacher samples, for the warm-up."""
    config = plan.config.trajectories
    domain, effort = cell

    def build(job: StageJob) -> None:
        _, generate = load_for_sampling(plan, job, *teachers.to_sample(job, cell))
        rollouts = generate(trajectory_rollouts(config, plan.prompts, cell))
        Cost(sampled=sum(rollout.sampled for rollout in rollouts)).save(job.folder)
        write_trajectories(job.folder, kept_trajectories(config, cell, rollouts))

    fingerprint = parts.stage("trajectories") | parts.episodes([domain], graded=config.keep != "all", judged=False)
    fingerprint |= section_entries("trajectories", config) | _distill_weights(plan, [domain]) | teachers.fingerprint
    return Stage(f"trajectories-{domain}-{effort}", teachers.inputs([cell]), fingerprint, build)


def warmup_stage(plan: Plan, parts: Fingerprints, start: Stage, teachers: Teachers) -> Stage:
    """SFT of the student on every teacher's trajectories."""
    config = plan.config.warmup
    cells = plan.prompts.cells
    sources = {cell: trajectories_stage(plan, parts, cell, teachers) for cell in cells}
    training = StageTraining(plan, config.optim, not_none(config.steps), cells, config.snapshots)

    def build(job: StageJob) -> None:
        trajectories = {cell: read_trajectories(job.folder_of(source)) for cell, source in sources.items()}
        training.run(job, job.model_of(start), warmup_data(config, plan.prompts, trajectories), lambda _: SFT())

    fingerprint = parts.stage("warmup") | parts.policy() | parts.training("warmup")
    fingerprint |= _distill_weights(plan, plan.domains) | parts.validation(config.snapshots)
    return Stage("warmup", [start, *sources.values()], fingerprint, build, growth=training.growth(fingerprint))


def mopd_stage(plan: Plan, parts: Fingerprints, start: Stage, teachers: Teachers) -> Stage:
    """On-policy distillation of the teachers into the student."""
    config = plan.config.mopd
    cells = plan.prompts.cells
    training = StageTraining(plan, config.optim, not_none(config.steps), cells, config.snapshots, config.temperature)

    def build(job: StageJob) -> None:
        by_cell = teachers.to_score(job, cells)
        reference = job.model_of(start)

        def algorithm_for(learner: Learner) -> Distillation:
            objective = Objective(config.loss, learner, config.temperature, reference, plan.algorithms.mopd_loss)
            return Distillation(config, objective, by_cell)

        data = student_rollouts(config, plan.prompts, job.rollouts, plan.config.lag)
        training.run(job, reference, data, algorithm_for)

    fingerprint = parts.stage("mopd") | parts.episodes(plan.domains, graded=False) | parts.user_code("mopd")
    fingerprint |= parts.training("mopd", without=("teacher", "vllm")) | teachers.fingerprint
    fingerprint |= value_entries({"rollout.routing_replay": plan.config.rollout.routing_replay})
    fingerprint |= _distill_weights(plan, plan.domains) | parts.lag(config.partial) | parts.validation(config.snapshots)
    return Stage("mopd", [start, *teachers.inputs(cells)], fingerprint, build, growth=training.growth(fingerprint))


def average_stage(plan: Plan, parts: Fingerprints, experts: Sequence[Stage]) -> Stage:
    """The baseline that averages the experts' weights."""

    def build(job: StageJob) -> None:
        models = [job.model_of(expert) for expert in experts]
        job.backend.run(functools.partial(save_average, plan.models, models, job.model_folder))

    return Stage("average", experts, parts.stage("average") | parts.adapters(), build)


def _distill_weights(plan: Plan, domains: Iterable[str]) -> Fingerprint:
    return value_entries(
        {f"domains.{name}.distill_weight": plan.config.domains[name].distill_weight for name in domains}
    )
