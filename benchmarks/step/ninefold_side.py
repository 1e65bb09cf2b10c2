"""Ninefold's real step: the RL stage's own algorithm and loop, Ray actors, the weight sync and the optimiser."""

import json
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.step import fixtures, workloads
from benchmarks.step.workloads import Workload
from ninefold.core.cluster import Cluster, Resources
from ninefold.core.machine import local_cpus
from ninefold.core.settings import not_none
from ninefold.envs.types import Task
from ninefold.harnesses.rotation import Rotation
from ninefold.pipeline.checks.model_support import policy_spec
from ninefold.pipeline.config import Config
from ninefold.rl.algorithms.advantages import advantage_rule
from ninefold.rl.algorithms.budgets import Budgets
from ninefold.rl.algorithms.objective import Objective
from ninefold.rl.algorithms.policy_gradient import PolicyGradient, Problems, RlConfig, budgeted_rollouts
from ninefold.rl.models.hardware import choose_device, keep_freed_memory
from ninefold.rl.models.lora import Lora
from ninefold.rl.models.storage.base import from_pretrained
from ninefold.rl.models.storage.store import ModelStore
from ninefold.rl.rollout.buffer import PartialConfig
from ninefold.rl.rollout.manager import RolloutManager
from ninefold.rl.rollout.prompts import Prompt, PromptBuilder
from ninefold.rl.rollout.types import Rollout, TokenLimits
from ninefold.rl.rollout.worker import RolloutConfig
from ninefold.rl.training.algorithm import TrainBatch
from ninefold.rl.training.checkpoints import CheckpointConfig, Checkpoints
from ninefold.rl.training.learners.local import LocalBackend
from ninefold.rl.training.learners.scoring import trained_tokens
from ninefold.rl.training.loop import train
from ninefold.rl.training.optim.optimizers import OptimConfig
from ninefold.rl.training.resumption import Resumption
from ninefold.rl.training.tracking import Tracker, WandbConfig

_CONTEXT = 4096


def run(
    workload: Workload,
    steps: int,
    partial: dict[str, Any] | None = None,
    rollout: dict[str, Any] | None = None,
    lag: int = 0,
    learner_threads: int | None = None,
    **settings: Any,
) -> list[dict[str, float]]:
    """Train on a workload, and return each step's metrics."""
    keep_freed_memory()
    if learner_threads:
        torch.set_num_threads(learner_threads)
    rl = RlConfig(workload.prompts, workload.samples, partial=PartialConfig(**partial or {}))
    rl.optim = OptimConfig("adamw", workloads.LEARNING_RATE)
    defaults: dict[str, Any] = {"quant": "none", "micro_batch_tokens": workload.micro_batch_tokens}
    defaults["model"] = workloads.MODEL
    actors: dict[str, Any] = {"actors": 1, "cpus_per_actor": local_cpus()}
    config = Config(max_context=_CONTEXT, rollout=RolloutConfig(**actors | (rollout or {})), **defaults | settings)
    base = from_pretrained(config.model)
    spec = policy_spec(config, base, choose_device(config.device))
    lora = Lora(config.lora, base, config.model, seed=0) if config.lora.rank else None
    learner = LocalBackend(ModelStore(base, lora)).learner(None, spec, rl.optim, steps)
    # Paused groups let a step draw more than its prompts.
    texts = workloads.prompts(base.renderer.tokenizer, workload, 2 * steps * workload.prompts)
    tasks = [Task("chatter", text, text, {"tool_seconds": workload.tool_seconds}) for text in texts]
    problems = {"any": Problems(tasks, Budgets(dict.fromkeys(texts, _CONTEXT), {}))}
    taus = {("any", "any"): [1.0] * steps}

    class FixedPrompts(PromptBuilder):
        def rollout(self, prompt: Prompt, group: int, seed: int, *_: Any, **__: Any) -> Rollout:
            harness = fixtures.FixedTurns("fixed", workloads.SYSTEM, turns=fixtures.turns_of(workload, seed))
            return Rollout(prompt.task, harness, *prompt.cell, "", TokenLimits(_CONTEXT, _CONTEXT), group, seed)

    class Checked(PolicyGradient):
        def build_batch(self, rollouts: list[Rollout], step: int) -> TrainBatch:
            batch = super().build_batch(rollouts, step)
            trained = trained_tokens(batch.samples)
            if trained != sum(rollout.sampled for rollout in rollouts):
                raise RuntimeError("a group was skipped")
            if {sample.trained[0] for sample in batch.samples} != {workload.prompt_tokens}:
                raise RuntimeError("a prompt is not of the workload's length")
            return replace(batch, metrics=batch.metrics | {"tokens": trained})

    with tempfile.TemporaryDirectory() as folder, Cluster(config.ray) as cluster:
        resources = Resources(not_none(config.rollout.cpus_per_actor), spec.device == "cuda")
        families = {"chatter": fixtures.Chatter()}
        worker = fixtures.worker_for(workload)
        manager = RolloutManager(config.rollout, cluster, resources, base.renderer, families, worker=worker)
        prompts = FixedPrompts(0, Rotation(config.harness, []), {}, {}, _CONTEXT)
        data = budgeted_rollouts(rl, prompts, manager, problems, taus, lag)
        with Tracker(WandbConfig("disabled"), Path(folder), base.renderer, {}).stage("ninefold") as log:
            resumption = Resumption(Checkpoints(CheckpointConfig(minutes=math.inf), Path(folder)), data, learner, log)
            advantages = advantage_rule(rl.advantage, rl.loss.preset.advantage)
            algorithm = Checked(rl, Objective(rl.loss, learner), advantages, taus, problems)
            train(data, algorithm, learner, manager, resumption, log, probe=lambda step: None)
        logged = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [step | {"seconds": step["seconds/collect"] + step["seconds/learn"]} for step in logged]
