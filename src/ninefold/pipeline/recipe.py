"""The recipe as a graph of stages: cold start, experts, distillation, export and evaluation."""

from dataclasses import dataclass
from typing import NamedTuple

from ninefold.evaluation.evaluate import EvalOptions
from ninefold.pipeline.cache.fingerprint_parts import Fingerprints
from ninefold.pipeline.graph import Stage, StageGraph
from ninefold.pipeline.plan import Plan
from ninefold.pipeline.stages.budgets import budgets_stage, held_out_tasks
from ninefold.pipeline.stages.cold_start import base_stage, sft_stage
from ninefold.pipeline.stages.evaluation import evaluation_stage, frontier_stage
from ninefold.pipeline.stages.experts import expert_stages, first_budgets_stage, joint_stage
from ninefold.pipeline.stages.export import export_stage
from ninefold.pipeline.stages.merging import average_stage, mopd_stage, warmup_stage
from ninefold.pipeline.stages.teachers import Teachers
from ninefold.rl.rollout.prompts import Cell


class Evaluation(NamedTuple):
    """A stage that scores a model, with the name that results give the model."""

    model: str
    stage: Stage


@dataclass(frozen=True)
class Recipe:
    """A run's graph, and the stages in it that the run's outputs come from."""

    graph: StageGraph
    experts: dict[Cell, Stage]
    export: Stage | None
    evaluations: list[Evaluation]
    held_out_budgets: dict[str, Stage]
    """By domain. They are only for reporting how often a model overruns on held-out tasks."""
    frontier: Stage | None


def build_recipe(plan: Plan, parts: Fingerprints) -> Recipe:
    """Lay out the stages that a plan asks for. Nothing is trained or written."""
    wanted = plan.config.stages
    start = sft_stage(plan, parts) if "sft" in wanted else base_stage(plan, parts)

    budgets = {}
    experts: dict[Cell, Stage] = {}
    for domain in plan.domains:
        if plan.measures_budgets(domain):
            budgets[domain] = first_budgets_stage(plan, parts, domain, start)
        experts |= expert_stages(plan, parts, domain, start, budgets.get(domain))

    teachers = Teachers(plan, parts, experts)
    merged: dict[str, Stage] = {}
    if "joint" in wanted:
        merged["joint"] = joint_stage(plan, parts, start, budgets)
    if "average" in wanted:
        merged["average"] = average_stage(plan, parts, list(experts.values()))
    if "warmup" in wanted:
        merged["warmup"] = warmup_stage(plan, parts, start, teachers)
    if "mopd" in wanted:
        merged["student"] = mopd_stage(plan, parts, merged.get("warmup", start), teachers)

    graph = StageGraph()
    models = [*experts.values(), *merged.values()]

    # Several experts that were not merged leave no one model to export.
    export = None
    if merged or len(experts) < 2:
        export = export_stage(plan, parts, models[-1] if models else start)
        graph.products[export.name] = False
    graph.products |= {expert.name: export is not None for expert in experts.values()}

    scorers = teachers if plan.outside_teacher or len(experts) == len(plan.prompts.cells) else None
    evaluations = _evaluations(plan, parts, start, experts, merged, export, scorers)
    frontier = frontier_stage(plan, parts, start) if models and plan.config.eval.frontier_samples else None
    held_out_budgets = {
        domain: budgets_stage(plan, parts, f"eval-budgets-{domain}", held_out_tasks(plan, domain), start, earlier)
        for domain, earlier in budgets.items()
    }
    graph.add([start, *budgets.values()])
    if plan.config.stop_after_expert:
        # Each expert is scored before the next is trained.
        graph.add(stage for model, stage in evaluations if model in (start.name, "expert"))
    graph.add([*models, export] if export else models)
    graph.add(evaluation.stage for evaluation in evaluations)
    graph.add(held_out_budgets.values())
    graph.add([frontier] if frontier else [])
    return Recipe(graph, experts, export, evaluations, held_out_budgets, frontier)


def _evaluations(
    plan: Plan,
    parts: Fingerprints,
    start: Stage,
    experts: dict[Cell, Stage],
    merged: dict[str, Stage],
    export: Stage | None,
    teachers: Teachers | None,
) -> list[Evaluation]:
    cells = plan.prompts.cells
    options = EvalOptions(greedy=True, loss=True)
    first = evaluation_stage(plan, parts, start.name, start, cells, options, teachers if plan.outside_teacher else None)
    evaluations = [Evaluation(start.name, first)]
    if plan.sampled_teacher and plan.config.eval.teacher:
        stage = evaluation_stage(plan, parts, "teacher", plan.sampled_teacher, cells, EvalOptions(greedy=True))
        evaluations.append(Evaluation("teacher", stage))

    options = EvalOptions(greedy=True, held_out_harnesses=plan.config.eval.expert_harnesses)
    for cell, expert in experts.items():
        evaluations.append(Evaluation("expert", evaluation_stage(plan, parts, expert.name, expert, [cell], options)))

    for name, model in merged.items():
        is_final = name != "warmup" or "student" not in merged
        options = EvalOptions(greedy=is_final, held_out_harnesses=is_final, side=not is_final)
        evaluations.append(Evaluation(name, evaluation_stage(plan, parts, name, model, cells, options, teachers)))

    if export:
        stage = evaluation_stage(plan, parts, "export", export, cells, EvalOptions(side=True), served=True)
        evaluations.append(Evaluation("export", stage))
    return evaluations
