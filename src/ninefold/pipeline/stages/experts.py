"""The RL stages: each domain's chain of experts, and the joint baseline."""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ninefold.core.settings import not_none
from ninefold.pipeline.cache.fingerprint import Fingerprint, section_entries, value_entries
from ninefold.pipeline.cache.fingerprint_parts import Fingerprints
from ninefold.pipeline.graph import Stage, StageJob
from ninefold.pipeline.plan import Plan
from ninefold.pipeline.stages.budgets import TaskSet, budgets_stage, training_tasks
from ninefold.pipeline.stages.common import StageTraining
from ninefold.rl.algorithms.budgets import Budgets
from ninefold.rl.algorithms.curriculum import Curriculum
from ninefold.rl.algorithms.objective import Objective
from ninefold.rl.algorithms.policy_gradient import (
    PolicyGradient,
    Problems,
    Taus,
    budgeted_rollouts,
    joint_problems,
    joint_steps,
    steps_of,
)
from ninefold.rl.algorithms.stalls import StallMonitor
from ninefold.rl.algorithms.tau_schedule import expert_taus, joint_taus, previous_tau
from ninefold.rl.models.storage.base import StartingModel
from ninefold.rl.models.storage.store import ModelStore
from ninefold.rl.rollout.prompts import Cell
from ninefold.rl.training.learners.base import Learner

_log = logging.getLogger(__name__)


def first_budgets_stage(plan: Plan, parts: Fingerprints, domain: str, start: Stage) -> Stage:
    """b0 for the problems of a domain's first RL stage."""
    spans = _expert_spans(plan, domain)
    span = next(iter(spans.values())) if spans else _joint_span(plan)
    return budgets_stage(plan, parts, f"budgets-{domain}", training_tasks(plan, domain, span), start)


def expert_stages(
    plan: Plan, parts: Fingerprints, domain: str, start: Stage, budgets: Stage | None
) -> dict[Cell, Stage]:
    """A domain's experts, each starting from the one before. Without `experts` in `stages`, only the given ones."""
    efforts = list(plan.config.efforts)
    spans = _expert_spans(plan, domain)
    experts = {}
    previous = start
    for effort in efforts:
        cell = (domain, effort)
        if cell in plan.given:
            experts[cell] = _given_expert_stage(plan, parts, cell)
        elif effort in spans:
            tasks = training_tasks(plan, domain, spans[effort])
            if budgets and spans[effort].start and not tasks.is_pool:
                budgets = budgets_stage(plan, parts, f"budgets-{domain}-{effort}", tasks, start, budgets)
            taus = {cell: expert_taus(plan.config.domains[domain], efforts, effort)}
            own_budgets = {domain: budgets} if budgets else {}
            experts[cell] = _rl_stage(plan, parts, f"expert-{domain}-{effort}", taus, [tasks], previous, own_budgets)
        previous = experts.get(cell, previous)
    return experts


def joint_stage(plan: Plan, parts: Fingerprints, start: Stage, budgets: Mapping[str, Stage]) -> Stage:
    """The baseline that trains one model on every cell at once."""
    config = plan.config
    tasks = {domain: training_tasks(plan, domain, _joint_span(plan)) for domain in plan.domains}
    extended = dict(budgets)
    for domain, earlier in budgets.items():
        if not tasks[domain].is_pool:
            extended[domain] = budgets_stage(plan, parts, f"budgets-{domain}-joint", tasks[domain], start, earlier)
    steps = joint_steps(config.joint, config.domains)
    taus = joint_taus(config.domains, list(config.efforts), steps)
    stage = _rl_stage(plan, parts, "joint", taus, list(tasks.values()), start, extended)
    return replace(stage, fingerprint=stage.fingerprint | value_entries({"joint.steps": steps}))


def _rl_stage(
    plan: Plan,
    parts: Fingerprints,
    name: str,
    taus: Taus,
    tasks: Sequence[TaskSet],
    start: Stage,
    budgets: Mapping[str, Stage],
) -> Stage:
    """RL on the cells in `taus`. `tasks` has a set for each of their domains."""
    config = plan.config.rl
    cells = list(taus)
    settled = _settled_step(taus) if config.budgets is True else 1
    training = StageTraining(plan, config.optim, steps_of(taus), cells, config.snapshots, config.temperature, settled)

    def build(job: StageJob) -> None:
        problems = {}
        for own in tasks:
            measured = Budgets.load(job.folder_of(budgets[own.domain])) if own.domain in budgets else None
            # Refills and a curriculum draw more than the stretch, which only a stage with no budgets can go beyond.
            drawn = own.endless() if own.endless and not measured else own.draw()
            problems[own.domain] = Problems(drawn, measured, in_order=not own.is_pool)
        last_domain, last_effort = cells[-1]
        monitor = StallMonitor(plan.domains[last_domain], last_effort)
        if job.shorter and settled > 1:
            tau = taus[cells[-1]][job.shorter.steps]
            _log.info("tau now anneals until step %d, and goes on from %.3g.", settled, tau)

        def algorithm_for(learner: Learner) -> PolicyGradient:
            objective = Objective(
                config.loss, learner, config.temperature, job.model_of(start), plan.algorithms.rl_loss
            )
            return PolicyGradient(config, objective, plan.algorithms.advantages, taus, problems, plan.judge, monitor)

        curriculum = _curriculum(plan, list(problems))
        data = budgeted_rollouts(config, plan.prompts, job.rollouts, problems, taus, plan.config.lag, curriculum)
        training.run(job, job.model_of(start), data, algorithm_for)

    settings = parts.stage(name.partition("-")[0]) | parts.episodes([own.domain for own in tasks])
    settings |= parts.training("rl", without=["steps"]) | parts.lag(config.partial) | parts.user_code("rl")
    settings |= value_entries({"rollout.routing_replay": plan.config.rollout.routing_replay})
    for cell in cells:
        settings |= _schedule_fingerprint(plan, cell)
    fingerprint = dict(settings)
    for own in tasks:
        fingerprint |= own.fingerprint
        settings |= own.fingerprint if own.is_pool else value_entries({f"its first {own.domain} problem": own.start})
    stretches = {key for own in tasks if not own.is_pool for key in own.fingerprint}
    for domain, stage in budgets.items():
        settings |= {f"{domain}: {key}": entry for key, entry in stage.fingerprint.items() if key not in stretches}
    growth = training.growth(settings, frozenset(stage.name for stage in budgets.values()))
    return Stage(name, [start, *budgets.values()], fingerprint, build, growth=growth)


def _settled_step(taus: Taus) -> int:
    """Return the first step, counted from 1, from which every tau has its last value."""
    return 1 + max(own.index(own[-1]) for own in taus.values())


def _curriculum(plan: Plan, domains: Sequence[str]) -> Curriculum | None:
    config = plan.config.rl.curriculum
    return None if config.kind == "none" else Curriculum(config, plan.data.levels(domains), plan.config.seed)


def _given_expert_stage(plan: Plan, parts: Fingerprints, cell: Cell) -> Stage:
    """A copy of a model that the user gave as an expert, saved with the student's config and tokenizer."""
    domain, effort = cell
    given = plan.given[cell]

    def build(job: StageJob) -> None:
        # This run did not train it, so it is not recorded as trained with QAT.
        job.backend.run(functools.partial(_save_copy, ModelStore(plan.base), given, job.model_folder))

    fingerprint = parts.stage("base") | parts.model(given, f"domains.{domain}.experts.{effort}.model")
    return Stage(f"expert-{domain}-{effort}", [], fingerprint | parts.tokenizer, build)


def _save_copy(store: ModelStore, model: StartingModel, folder: Path) -> None:
    store.save_whole(folder, model.load())


def _expert_spans(plan: Plan, domain: str) -> dict[str, range]:
    """Return each trained expert's stretch of the domain's problems, by effort. It begins where the last ended."""
    spans = {}
    start = 0
    for effort, expert in plan.config.domains[domain].experts.items():
        if plan.trains_experts(domain) and (domain, effort) not in plan.given:
            spans[effort] = range(start, start + not_none(expert.steps) * plan.config.rl.prompts)
            start = spans[effort].stop
    return spans


def _joint_span(plan: Plan) -> range:
    config = plan.config
    return range(joint_problems(config.joint, config.rl, config.domains))


def _schedule_fingerprint(plan: Plan, cell: Cell) -> Fingerprint:
    name, effort = cell
    domain = plan.config.domains[name]
    expert = domain.experts[effort]
    tau_start = expert.tau_start or previous_tau(domain, list(plan.config.efforts), effort)
    return section_entries(f"domains.{name}.experts.{effort}", replace(expert, tau_start=tau_start), without=["model"])
