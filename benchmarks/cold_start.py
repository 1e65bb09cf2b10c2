"""The settings that the studies of SmolLM2's cold start share."""

from pathlib import Path
from typing import Any

from benchmarks import workloads
from ninefold.pipeline.config import Config
from ninefold.rl.algorithms.sft import SftConfig
from ninefold.rl.algorithms.workbench import ProbeConfig
from ninefold.rl.rollout.worker import RolloutConfig
from ninefold.rl.training.optim.optimizers import OptimConfig
from ninefold.rl.training.tracking import WandbConfig

EFFORT = "max"


def cold_start(folder: Path, seed: int, steps: int, lr: float, **settings: Any) -> Config:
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
