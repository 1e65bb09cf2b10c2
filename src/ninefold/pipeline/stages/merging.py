"""The stages that merge the experts into one student: trajectories, the warm-up and distillation, or averaging."""

import functools
from collections.abc import Iterable, Mapping, Sequence

from ninefold.core.settings import not_none
from ninefold.distill.average import save_average
from ninefold.distill.mopd import Distillation, student_rollouts
from ninefold.distill.teachers import check_vocabulary
from ninefold.distill.warmup import kept_trajectories, trajectory_rollouts, warmup_data
from ninefold.pipeline.cache.fingerprint import Fingerprint, section_entries, value_entries
from ninefold.pipeline.cache.fingerprint_parts import Fingerprints
from ninefold.pipeline.graph import Stage, StageJob
from ninefold.pipeline.plan import Plan
from ninefold.pipeline.stages.common import load_for_sampling, train_and_save
from ninefold.rl.algorithms.sft import SFT
from ninefold.rl.rollout.prompts import Cell
from ninefold.rl.rollout.records import read_trajectories, write_trajectories
from ninefold.rl.training.cost import Cost


def trajectories_stage(plan: Plan, parts: Fingerprints, cell: Cell, expert: Stage) -> Stage:
    """Episodes that one expert samples, for the warm-up."""
    config = plan.config.trajectories
    domain, effort = cell

    def build(job: StageJob) -> None:
        _, generate = load_for_sampling(plan, job, job.model_of(expert), plan.spec)
        rollouts = generate(trajectory_rollouts(config, plan.prompts, cell))
        Cost(sampled=sum(rollout.sampled for rollout in rollouts)).save(job.folder)
        write_trajectories(job.folder, kept_trajectories(config, cell, rollouts))

    fingerprint = parts.stage("trajectories") | parts.episodes([domain], graded=config.keep != "all", judged=False)
    fingerprint |= section_entries("trajectories", config) | _distill_weights(plan, [domain])
    return Stage(f"trajectories-{domain}-{effort}", [expert], fingerprint, build)


def warmup_stage(plan: Plan, parts: Fingerprints, start: Stage, experts: Mapping[Cell, Stage]) -> Stage:
    """SFT of the student on every expert's trajectories."""
    config = plan.config.warmup
    sources = {cell: trajectories_stage(plan, parts, cell, expert) for cell, expert in experts.items()}

    def build(job: StageJob) -> None:
        trajectories = {cell: read_trajectories(job.folder_of(source)) for cell, source in sources.items()}
        data = warmup_data(config, plan.prompts, trajectories)
        learner = job.backend.learner(job.model_of(start), plan.spec, config.optim, not_none(config.steps))
        train_and_save(plan, job, data, SFT(), learner, plan.prompts.cells)

    fingerprint = parts.stage("warmup") | parts.policy() | section_entries("warmup", config)
    fingerprint |= _distill_weights(plan, plan.domains)
    return Stage("warmup", [start, *sources.values()], fingerprint, build)


def mopd_stage(plan: Plan, parts: Fingerprints, start: Stage, experts: Mapping[Cell, Stage]) -> Stage:
    """Multi-teacher on-policy distillation of the experts into the student."""
    config = plan.config.mopd

    def build(job: StageJob) -> None:
        teachers = {cell: job.model_of(expert) for cell, expert in experts.items()}
        for teacher in teachers.values():
            check_vocabulary(teacher, plan.base.renderer)
        data = student_rollouts(config, plan.prompts, job.rollouts, plan.config.lag)
        steps = not_none(config.steps)
        learner = job.backend.learner(job.model_of(start), plan.spec, config.optim, steps, config.temperature)
        train_and_save(plan, job, data, Distillation(config, learner, teachers), learner, plan.prompts.cells)

    fingerprint = parts.stage("mopd") | parts.episodes(plan.domains, graded=False) | section_entries("mopd", config)
    fingerprint |= value_entries({"rollout.routing_replay": plan.config.rollout.routing_replay})
    fingerprint |= _distill_weights(plan, plan.domains) | parts.lag(config.partial)
    return Stage("mopd", [start, *experts.values()], fingerprint, build)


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
