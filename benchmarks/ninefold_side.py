"""Ninefold's real step: the expert stage's course and loop, Ray actors, weight publication and the optimiser."""

import json
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import fixtures, workloads
from benchmarks.workloads import Workload
from ninefold.core.cluster import Cluster, Resources, local_cpus
from ninefold.core.settings import known
from ninefold.envs.types import Task
from ninefold.harnesses.rotation import Rotation
from ninefold.pipeline.checks.model_support import policy_spec
from ninefold.pipeline.config import Config
from ninefold.rl.algorithms.budgets import Budgets
from ninefold.rl.algorithms.policy_gradient import PolicyGradient, Problems, RlConfig
from ninefold.rl.algorithms.workbench import Workbench
from ninefold.rl.models.base import from_pretrained
from ninefold.rl.models.hardware import choose_device, keep_freed_memory
from ninefold.rl.models.policy import Policy
from ninefold.rl.rollout.buffer import PartialConfig
from ninefold.rl.rollout.manager import RolloutManager
from ninefold.rl.rollout.types import Rollout, TokenLimits
from ninefold.rl.rollout.worker import RolloutConfig
from ninefold.rl.training.checkpoints import CheckpointConfig, Checkpoints
from ninefold.rl.training.learners.local import LocalLearner
from ninefold.rl.training.loop import TrainBatch, train
from ninefold.rl.training.optim.optimizers import OptimConfig
from ninefold.rl.training.tracking import Tracker, WandbConfig

_CONTEXT = 4096


def run(
    workload: Workload,
    steps: int,
    partial: dict[str, Any] | None = None,
    rollout: dict[str, Any] | None = None,
    **settings: Any,
) -> list[dict[str, float]]:
    keep_freed_memory()
    rl = RlConfig(workload.prompts, workloads.SAMPLES, partial=PartialConfig(**partial or {}))
    rl.optim = OptimConfig("adamw", workloads.LEARNING_RATE)
    defaults: dict[str, Any] = {"quant": "none", "micro_batch_tokens": workload.micro_batch_tokens}
    actors: dict[str, Any] = {"actors": 1, "cpus_per_actor": local_cpus()}
    config = Config(max_context=_CONTEXT, rollout=RolloutConfig(**actors | (rollout or {})), **defaults | settings)
    base = from_pretrained(workloads.MODEL)
    policy = Policy(policy_spec(config, base, choose_device("auto")))
    learner = LocalLearner(policy, base.weights(), rl.optim, steps)
    # Paused groups let a step draw more than its prompts.
    texts = workloads.prompts(base.renderer.tokenizer, workload, 2 * steps * workload.prompts)
    tasks = [Task("chatter", text, text, {"tool_seconds": workload.tool_seconds}) for text in texts]

    class Bench(Workbench):
        def rollout(self, cell: Any, task: Task, harness: Any, group: int, seed: int, *_: Any, **__: Any) -> Rollout:
            harness = fixtures.FixedTurns("fixed", workloads.SYSTEM, turns=fixtures.turns_of(workload, seed))
            return Rollout(task, harness, cell[0], cell[1], "", TokenLimits(_CONTEXT, _CONTEXT), group, seed)

    class Counted(PolicyGradient):
        def weigh(self, batch: list[Rollout]) -> TrainBatch:
            lesson = super().weigh(batch)
            trained = sum(len(row.trained) for row in lesson.rows)
            if trained != sum(rollout.sampled for rollout in batch):
                raise RuntimeError("a group was skipped")
            if {row.trained[0] for row in lesson.rows} != {workload.prompt_tokens}:
                raise RuntimeError("a prompt is not of the workload's length")
            return replace(lesson, metrics=lesson.metrics | {"tokens": trained})

    with tempfile.TemporaryDirectory() as folder, Cluster(config.ray) as cluster:
        claim = Resources(known(config.rollout.cpus_per_actor), policy.spec.device == "cuda")
        families, worker = {"chatter": fixtures.Chatter()}, fixtures.worker_for(workload)
        pool = RolloutManager(config.rollout, cluster, claim, base.renderer, families, worker=worker)
        tracker = Tracker(WandbConfig("disabled"), Path(folder), base.renderer, {})
        bench = Bench(
            0, policy, base.renderer, pool, Rotation(config.harness, []), {}, {}, _CONTEXT, config.probe, tracker
        )
        problems = Problems(tasks, Budgets(dict.fromkeys(texts, _CONTEXT), {}))
        course = Counted(bench, rl, {"any": problems}, {("any", "any"): [1.0] * steps})
        with tracker.stage("ninefold") as log:
            train(learner, course, list, 0, log, Checkpoints(CheckpointConfig(minutes=math.inf), Path(folder)))
        logged = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [step | {"seconds": step["seconds/collect"] + step["seconds/learn"]} for step in logged]
