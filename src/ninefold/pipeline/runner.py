"""The order of the stages."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ninefold.core import interrupts
from ninefold.core.cluster import Cluster
from ninefold.evaluation.evaluate import load_exams
from ninefold.evaluation.results import ResultRow, summarize
from ninefold.pipeline.cache import migration
from ninefold.pipeline.cache.folders import Artifact
from ninefold.pipeline.cache.stage_cache import StageCache
from ninefold.pipeline.checks.disk_needs import DiskNeeds, estimate
from ninefold.pipeline.plan import Plan
from ninefold.pipeline.recipe import Recipe
from ninefold.pipeline.run_folder import ownership
from ninefold.pipeline.run_folder.outputs import publish
from ninefold.rl.algorithms.budgets import Budgets
from ninefold.rl.algorithms.workbench import Cell, Workbench

_log = logging.getLogger(__name__)


class _Outcome(NamedTuple):
    experts: dict[Cell, Artifact]
    exported: Artifact | None
    exams: list[tuple[str, Artifact]]
    budgets: dict[str, Artifact]
    """Of the held-out tasks."""


def run(plan: Plan) -> list[ResultRow]:
    """Bring the run folder up to date with the plan, and return the rows of its `results.json`."""
    run_dir = Path(plan.config.run_dir)
    with ownership.locked(run_dir), interrupts.deferred(), plan.cluster() as cluster, plan.workbench(cluster) as bench:
        recipe = Recipe(plan, bench)
        needs = _foresee(plan, bench, recipe)
        _log.info("%s", needs)
        migration.upgrade(run_dir, asdict(plan.config))
        with ownership.recorded(run_dir, asdict(plan.config)):
            is_parallel = plan.placement.chains > 1
            together = partial(_train_chains_together, plan, cluster, recipe.store) if is_parallel else None
            outcome = _stages(plan, bench, recipe, together)
            rows = _rows(plan, outcome, recipe.stalls)
            publish(plan.config, bench.tracker, recipe.store, rows, outcome.exported, outcome.experts)
    return rows


def check(plan: Plan) -> DiskNeeds:
    """What the run would add to the disk. It writes nothing, and refuses a run that cannot fit."""
    with plan.workbench(weightless=True) as bench:
        return _foresee(plan, bench, Recipe(plan, bench))


def _foresee(plan: Plan, bench: Workbench, recipe: Recipe) -> DiskNeeds:
    needs = estimate(plan, recipe.store.plan(partial(_stages, plan, bench, recipe)))
    needs.check()
    if needs.peak > needs.free:
        _log.warning("The disk has too little room for checkpoints. Lower checkpoint.keep, or the run may stop, full.")
    return needs


def _stages(
    plan: Plan,
    bench: Workbench,
    recipe: Recipe,
    together: Callable[[Artifact, dict[str, Artifact]], None] | None = None,
) -> _Outcome:
    stages, cells = plan.config.stages, bench.cells
    first, start = ("sft", recipe.sft()) if "sft" in stages else ("base", recipe.base())
    budgets = {d: recipe.budgets(d, start) for d in bench.domains if plan.measures_budgets(d)}
    if together:
        bench.shutdown()
        together(start, budgets)
    experts: dict[Cell, Artifact] = {}
    for domain in bench.domains:
        experts |= recipe.chain(domain, start, budgets.get(domain))
    merged: dict[str, Artifact] = {}
    if "joint" in stages:
        merged["joint"] = recipe.joint(start, budgets)
    if "average" in stages:
        merged["average"] = recipe.average(list(experts.values()))
    if "warmup" in stages:
        merged["warmup"] = recipe.warmup(start, experts)
    if "mopd" in stages:
        merged["student"] = recipe.mopd(merged.get("warmup", start), experts)
    # Several experts that were not merged leave no one model to export.
    exported = recipe.export([start, *experts.values(), *merged.values()][-1]) if merged or len(experts) < 2 else None
    if exported:
        recipe.store.require(exported)
    for expert in experts.values():
        recipe.store.require(expert, may_be_pruned=exported is not None)

    exams = [(first, recipe.exam(first, start, cells, greedy=True, loss=True))]
    for cell, expert in experts.items():
        name, unseen = "-".join(("expert", *cell)), plan.config.eval.expert_harnesses
        exams.append(("expert", recipe.exam(name, expert, [cell], greedy=True, held_out_harnesses=unseen)))
    teachers = experts if len(experts) == len(cells) else None
    for name, model in merged.items():
        final = name != "warmup" or "student" not in merged
        exam = recipe.exam(name, model, cells, teachers, greedy=final, held_out_harnesses=final, side=not final)
        exams.append((name, exam))
    if exported:
        exams.append(("export", recipe.exam("export", exported, cells, served=True, side=True)))
    return _Outcome(experts, exported, exams, {d: recipe.eval_budgets(d, start, like) for d, like in budgets.items()})


def _rows(plan: Plan, outcome: _Outcome, stalls: dict[str, str]) -> list[ResultRow]:
    budgets, rows = {domain: Budgets.load(artifact.path) for domain, artifact in outcome.budgets.items()}, []
    for model, artifact in outcome.exams:
        for exam in load_exams(artifact.path):
            tau = plan.config.domains[exam.domain].experts[exam.effort].tau
            limit = partial(budgets[exam.domain].limit, tau=tau) if exam.domain in budgets else None
            row = summarize(model, exam, plan.config.price, limit)
            stall = stalls.get(f"expert-{exam.domain}-{exam.effort}" if model == "expert" else model)
            rows.append(row | {"stalled": stall} if stall else row)
    return rows


def _train_chains_together(
    plan: Plan, cluster: Cluster, store: StageCache, sft: Artifact, budgets: dict[str, Artifact]
) -> None:
    """Each domain has a thread, with actors and a learner of its own. If one fails, the others save and stop."""

    def train(domain: str) -> None:
        try:
            with plan.workbench(cluster) as bench:
                Recipe(plan, bench, store.fork()).chain(domain, sft, budgets.get(domain))
        except Exception:
            interrupts.request()
            raise

    cluster.connect()
    with ThreadPoolExecutor(plan.placement.chains) as threads:
        chains = [threads.submit(train, domain) for domain in plan.domains if plan.trains_experts(domain)]
    if errors := [error for chain in chains if (error := chain.exception())]:
        raise min(errors, key=lambda error: isinstance(error, interrupts.Interrupted))
