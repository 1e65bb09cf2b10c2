"""The stages that measure b0, each problem's base token budget, on the cold-start model."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ninefold.envs.types import Task
from ninefold.pipeline.cache.fingerprint import Fingerprint, section_entries, value_entries
from ninefold.pipeline.cache.fingerprint_parts import Fingerprints
from ninefold.pipeline.graph import Stage, StageJob
from ninefold.pipeline.plan import Plan
from ninefold.pipeline.stages.common import load_for_sampling
from ninefold.rl.algorithms.budgeting import measure_budgets
from ninefold.rl.algorithms.budgets import Budgets


@dataclass(frozen=True)
class TaskSet:
    """Some of a domain's tasks, which are drawn only when a stage is built."""

    domain: str
    draw: Callable[[], list[Task]]
    fingerprint: Fingerprint
    """Stands for the tasks in a stage's fingerprint."""
    is_pool: bool = False
    """Whether every RL stage of the domain shuffles and repeats these same tasks."""
    is_held_out: bool = False
    endless: Callable[[], Iterator[Task]] | None = None
    """For a stretch of a domain's problems: it and all that follow."""
    start: int = 0
    """Where that stretch begins."""


def training_tasks(plan: Plan, domain: str, span: range) -> TaskSet:
    """Return an RL stage's tasks: this `span` of the domain's problems, unless it has a pool of generated ones."""
    pool = None if plan.domains[domain].file_key else plan.config.budget.tasks
    if pool:
        return TaskSet(
            domain, lambda: plan.prompts.tasks(domain, "train", pool), value_entries({"budget.tasks": pool}), True
        )
    # The span follows from `rl.prompts`, and from the steps of this expert and those before.
    fingerprint = value_entries({f"its stretch of {domain} problems": [span.start, span.stop]})

    def endless() -> Iterator[Task]:
        return plan.prompts.problems(domain, span.start)

    def draw() -> list[Task]:
        return list(itertools.islice(endless(), len(span)))

    return TaskSet(domain, draw, fingerprint, endless=endless, start=span.start)


def held_out_tasks(plan: Plan, domain: str) -> TaskSet:
    """Return the tasks that a domain is evaluated on."""
    count = plan.config.eval.tasks
    fingerprint = value_entries({"eval.tasks": count})
    return TaskSet(domain, lambda: plan.prompts.tasks(domain, "held_out", count), fingerprint, is_held_out=True)


def budgets_stage(
    plan: Plan, parts: Fingerprints, name: str, tasks: TaskSet, start: Stage, earlier: Stage | None = None
) -> Stage:
    """b0 for some tasks, added to the budgets of an `earlier` stage.

    Each RL stage's problems have a stage of their own, so that a change to its steps redoes nothing before it.
    """
    config = plan.config.budget
    percentile = plan.config.domains[tasks.domain].budget_percentile
    if percentile is not None:
        config = replace(config, percentile=percentile)

    def build(job: StageJob) -> None:
        measured = Budgets.load(job.folder_of(earlier)) if earlier else None
        _, generate = load_for_sampling(plan, job, job.model_of(start), plan.spec)
        measure_budgets(config, plan.prompts, generate, tasks.domain, tasks.draw(), measured).save(job.folder)

    fingerprint = parts.stage("budgets") | parts.episodes([tasks.domain], held_out=tasks.is_held_out, judged=False)
    fingerprint |= tasks.fingerprint | section_entries("budget", config, without=["tasks"])
    return Stage(name, [start, earlier] if earlier else [start], fingerprint, build)
