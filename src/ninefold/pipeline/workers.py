"""The processes that build a stage: a backend that holds its weights, and rollout actors that sample from them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ninefold.core.cluster import Cluster
from ninefold.core.errors import gpu_memory_errors
from ninefold.core.machine import local_cpus
from ninefold.core.settings import not_none
from ninefold.pipeline.cache.folders import STAGES
from ninefold.pipeline.checks.object_store import published_bytes
from ninefold.pipeline.plan import Plan
from ninefold.rl.inference.vllm.client import clients_for
from ninefold.rl.models.hardware import keep_freed_memory, visible_gpus
from ninefold.rl.rollout.manager import RolloutManager
from ninefold.rl.rollout.vllm_worker import VllmWorker
from ninefold.rl.rollout.weight_sync import WeightSync, vllm_weight_sync
from ninefold.rl.rollout.worker import RolloutWorker
from ninefold.rl.training.learners.base import Backend
from ninefold.rl.training.learners.local import LocalBackend
from ninefold.rl.training.learners.sharded import LearnerGroup, ShardedBackend


class Workers(NamedTuple):
    """What one running stage has to itself. No process starts until it is needed."""

    backend: Backend
    rollouts: RolloutManager


def cluster_for(plan: Plan, logs: Path | None = None) -> Cluster:
    """Return the run's Ray cluster, not yet connected. What its actors print is kept in the folder `logs`."""
    placement = plan.placement
    gpus = None
    if placement.device == "cuda":
        gpus = visible_gpus()[1:] if placement.driver_keeps_gpu else visible_gpus()
    specs = [plan.spec, plan.sampled_teacher.spec] if plan.sampled_teacher else [plan.spec]
    weights_bytes = max(published_bytes(plan.config, spec, placement) for spec in specs)
    return Cluster(plan.config.ray, gpus, bundles=placement.bundles(), weights_bytes=weights_bytes, log_folder=logs)


@contextlib.contextmanager
def open_workers(plan: Plan, cluster: Cluster, chain: int = 0) -> Iterator[Workers]:
    """Make one chain's workers, and shut them down afterwards."""
    keep_freed_memory()
    backend = _backend(plan, cluster, chain)
    rollouts = _rollout_manager(plan, cluster, chain)
    with gpu_memory_errors(), contextlib.ExitStack() as stack:
        stack.callback(backend.shutdown)
        stack.callback(rollouts.shutdown)
        yield Workers(backend, rollouts)


def _backend(plan: Plan, cluster: Cluster, chain: int) -> Backend:
    config = plan.config
    if plan.placement.learner_in_driver:
        return LocalBackend(plan.models, config.resident_teachers)
    resources = plan.placement.resources("rank", chain)
    group = LearnerGroup(config.learner, cluster, resources, plan.spec.device, config.rollout.timeout)
    return ShardedBackend(group, plan.models, config.resident_teachers)


def _vllm_sync(plan: Plan) -> WeightSync:
    rollout = plan.config.rollout
    folder = Path(plan.config.run_dir, STAGES, "served")
    servers = clients_for(rollout.vllm, rollout.timeout)
    return vllm_weight_sync(servers, plan.spec.device, folder, plan.base.renderer, plan.config.ranks_on_loopback)


def _rollout_manager(plan: Plan, cluster: Cluster, chain: int) -> RolloutManager:
    config = plan.config
    renderer = plan.base.renderer
    uses_vllm = bool(config.rollout.vllm.urls)
    return RolloutManager(
        config.rollout,
        cluster,
        plan.placement.resources("actor", chain),
        renderer,
        plan.data.families,
        sync=_vllm_sync(plan) if uses_vllm else None,
        worker=VllmWorker if uses_vllm else RolloutWorker,
        modules=plan.rotation.modules,
        driver_threads=None if uses_vllm or config.ray.address else _cores_left(plan),
    )


def _cores_left(plan: Plan) -> int:
    """Count the cores that a private Ray's actors leave to a learner in this process."""
    rollout = plan.config.rollout
    return max(1, local_cpus() // plan.placement.chains - rollout.actors * not_none(rollout.cpus_per_actor))
