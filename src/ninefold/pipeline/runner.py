"""Running a plan: build the stages that the run folder lacks, and publish the results."""

import contextlib
import functools
import logging
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ninefold.core import interrupts
from ninefold.core.cluster.logs import LOGS
from ninefold.evaluation import frontier
from ninefold.evaluation.evaluate import load_results
from ninefold.evaluation.results import ResultRow, summarize
from ninefold.pipeline.cache import migration
from ninefold.pipeline.cache.fingerprint_parts import Fingerprints
from ninefold.pipeline.cache.folders import Artifact, StageFolders
from ninefold.pipeline.cache.forecast import Forecast
from ninefold.pipeline.cache.stage_cache import StageCache
from ninefold.pipeline.checks.disk_needs import DiskNeeds, estimate
from ninefold.pipeline.graph import Stage, StageJob
from ninefold.pipeline.memory.fitting import checked_plan
from ninefold.pipeline.memory.plan import MemoryPlan
from ninefold.pipeline.plan import Plan
from ninefold.pipeline.recipe import Recipe, build_recipe
from ninefold.pipeline.review import stop_for_review
from ninefold.pipeline.run_folder import hub, safeguards
from ninefold.pipeline.run_folder.card_text import card_text
from ninefold.pipeline.run_folder.model_copies import EXPORT
from ninefold.pipeline.run_folder.outputs import publish
from ninefold.pipeline.workers import Workers, cluster_for, open_workers
from ninefold.rl.algorithms.budgets import Budgets
from ninefold.rl.algorithms.stalls import diagnose

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outlook:
    """What a run would do: its stages with their state in the cache, and the disk and memory that they need."""

    stages: Forecast
    disk: DiskNeeds
    memory: MemoryPlan

    def __str__(self) -> str:
        return f"{self.stages}\n{self.disk}\n{self.memory}"


def run(plan: Plan, sweep: Path | None = None) -> list[ResultRow]:
    """Bring the run folder up to date with the plan, and return the rows of its `results.json`.

    It reuses the stages of the other runs in `sweep`. With `stop_after_expert`, it may raise StoppedForReview.
    """
    run_dir = Path(plan.config.run_dir)
    with safeguards.locked(run_dir), interrupts.deferred():
        recipe, cache = recipe_and_cache(plan, sweep)
        outlook = _outlook(plan, recipe, cache)
        _log.info("%s", outlook.disk)
        _log.info("%s", outlook.memory.summary)
        migration.upgrade(run_dir, asdict(plan.config))
        with safeguards.recording_config(run_dir, asdict(plan.config)):
            finished = _obtain_stages(plan, recipe, cache, outlook.stages)
            rows = _result_rows(plan, recipe, finished)
            export = finished[recipe.export.name] if recipe.export else None
            experts = {cell: finished[stage.name] for cell, stage in recipe.experts.items()}
            card = card_text(plan, rows) if export else None
            publish(plan.config, plan.tracker, cache.folders, finished, rows, export, experts, card)
        if export:
            interrupts.check()
            hub.push(plan.config.export, run_dir / EXPORT, export.model_files)
    return rows


def check(plan: Plan) -> Outlook:
    """Work out what the run would do. It writes nothing, and refuses a run that cannot fit on the disk or in memory."""
    return _outlook(plan, *recipe_and_cache(plan))


def recipe_and_cache(plan: Plan, sweep: Path | None = None) -> tuple[Recipe, StageCache]:
    """Lay out a plan's stages, and open the cache in its run folder."""
    config = plan.config
    folders = StageFolders(Path(config.run_dir), Path(config.reuse) if config.reuse else None, sweep)
    cache = StageCache(folders, migration.FirstRelease(plan, folders).differences)
    return build_recipe(plan, Fingerprints(plan, folders.digests)), cache


def obtain_stage(cache: StageCache, stage: Stage, inputs: list[Artifact], workers: Workers) -> Artifact:
    """Return a stage from the cache, after building it on these workers if it is not there."""

    def build(folder: Path) -> None:
        by_name = {each.name: each for each in inputs}
        try:
            shorter = cache.shorter[stage.name]
            stage.build(StageJob(stage.name, folder, by_name, workers.backend, workers.rollouts, shorter))
        finally:
            workers.rollouts.release_weights()

    return cache.obtain(stage.name, stage.fingerprint, inputs, build)


def _outlook(plan: Plan, recipe: Recipe, cache: StageCache) -> Outlook:
    hub.check(plan.config.export, has_export=recipe.export is not None)
    forecast = cache.plan(recipe.graph)
    disk = estimate(plan, forecast.missing)
    disk.check()
    if disk.peak > disk.free:
        _log.warning("The disk has too little room for checkpoints. Lower checkpoint.keep, or the run may stop, full.")
    kinds = {name.partition("-")[0] for name, is_built in forecast.missing.items() if is_built}
    return Outlook(forecast, disk, checked_plan(replace(plan.memory, kinds=kinds)))


def _obtain_stages(plan: Plan, recipe: Recipe, cache: StageCache, forecast: Forecast) -> dict[str, Artifact]:
    so_far: dict[str, Artifact] = {}

    def obtain(stage: Stage, inputs: list[Artifact], workers: Workers) -> Artifact:
        started = time.time()
        finished = obtain_stage(cache, stage, inputs, workers)
        so_far[stage.name] = finished
        stall = _stall(plan, finished)
        if stall:
            _log.warning("%s", stall)
        if plan.config.stop_after_expert and finished.finished >= started:
            stop_for_review(plan, recipe, stage, so_far, functools.partial(_result_rows, plan, recipe, so_far))
        return finished

    at_once = plan.placement.chains if any(forecast.missing.values()) else 1
    with cluster_for(plan, Path(plan.config.run_dir, LOGS)) as cluster, contextlib.ExitStack() as stack:
        workers = [stack.enter_context(open_workers(plan, cluster, chain)) for chain in range(at_once)]
        if at_once > 1:
            # Ray must start from the main thread.
            cluster.connect()
        return recipe.graph.run(obtain, workers)


def _stall(plan: Plan, stage: Artifact) -> str | None:
    """Say why an RL stage learnt nothing. Other stages, and those that learnt, give None."""
    cells = {f"expert-{domain}-{effort}": (domain, effort) for domain, effort in plan.prompts.cells}
    cells["joint"] = plan.prompts.cells[-1]
    if stage.name not in cells:
        return None
    domain, effort = cells[stage.name]
    cause = diagnose(stage.path, plan.domains[domain], effort)
    return cause and f"{stage.name} {cause}"


def _result_rows(plan: Plan, recipe: Recipe, finished: Mapping[str, Artifact]) -> list[ResultRow]:
    """Return the rows of the evaluations that have finished."""
    measured = {domain: stage.name for domain, stage in recipe.held_out_budgets.items() if stage.name in finished}
    budgets = {domain: Budgets.load(finished[name].path) for domain, name in measured.items()}
    frontiers = {}
    if recipe.frontier and recipe.frontier.name in finished:
        frontiers = {(each.domain, each.harness): each for each in load_results(finished[recipe.frontier.name].path)}
    rows = []
    for model, stage in recipe.evaluations:
        if stage.name not in finished:
            continue
        stall = _stall(plan, finished[stage.inputs[0].name]) if stage.inputs else None
        for result in load_results(finished[stage.name].path):
            limit = None
            if result.domain in budgets:
                tau = plan.config.domains[result.domain].experts[result.effort].tau
                limit = functools.partial(budgets[result.domain].limit, tau=tau)
            row = summarize(model, result, plan.config.price, limit)
            samples = frontiers.get((result.domain, result.harness))
            if samples and stage is not recipe.evaluations[0].stage:
                row |= frontier.later_columns(samples, result, row["tokens"])
            elif samples and samples.effort == result.effort:
                row |= frontier.start_columns(samples)
            rows.append(row | {"stalled": stall} if stall else row)
    return rows
