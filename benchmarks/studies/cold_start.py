"""The settings that the studies of SmolLM2's cold start share."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.step import workloads
from ninefold.pipeline.cache.fingerprint_parts import Fingerprints
from ninefold.pipeline.cache.folders import Artifact, StageFolders
from ninefold.pipeline.cache.stage_cache import StageCache
from ninefold.pipeline.config import Config
from ninefold.pipeline.graph import Stage, StageGraph
from ninefold.pipeline.plan import Plan
from ninefold.pipeline.runner import obtain_stage
from ninefold.pipeline.workers import cluster_for, open_workers
from ninefold.rl.algorithms.probe import ProbeConfig
from ninefold.rl.algorithms.sft import SftConfig
from ninefold.rl.rollout.worker import RolloutConfig
from ninefold.rl.training.optim.optimizers import OptimConfig
from ninefold.rl.training.tracking import WandbConfig

EFFORT = "max"


def build_stages(plan: Plan, stages: Sequence[Stage]) -> dict[str, Artifact]:
    """Build some stages and their inputs, unless the plan's run folder has them."""
    graph = StageGraph()
    graph.add(stages)
    cache = StageCache(StageFolders(Path(plan.config.run_dir)))
    with cluster_for(plan) as cluster, open_workers(plan, cluster) as workers:
        return graph.run(functools.partial(obtain_stage, cache), [workers])


def fingerprints(plan: Plan) -> Fingerprints:
    """Return the maker of a plan's fingerprints."""
    return Fingerprints(plan, StageFolders(Path(plan.config.run_dir)).digests)


def cold_start(folder: Path, seed: int, steps: int, lr: float, **settings: Any) -> Config:
    """Return the config of an SFT run of SmolLM2 at one effort."""
    return Config(
        run_dir=str(folder),
        seed=seed,
        model=workloads.MODEL,
        efforts={EFFORT: "Take all the care you need, and check your work."},
        sft=SftConfig(steps, optim=OptimConfig("adamw", lr, warmup_steps=5, decay_share=0.5)),
        probe=ProbeConfig(times=0),
        rollout=RolloutConfig(actors=1, cpus_per_actor=2, cache_megabytes=2048),
        wandb=WandbConfig("disabled"),
        **settings,
    )
