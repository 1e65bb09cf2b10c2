"""Where the actors and the learner's ranks go. Ray would leave one that fits nowhere waiting for ever."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ninefold.core.cluster import Resources
from ninefold.core.errors import InputError
from ninefold.core.settings import known, setting
from ninefold.rl.rollout.worker import RolloutConfig
from ninefold.rl.training.learners.base import LearnerConfig

# Over a half, so that no two ranks land on one GPU.
_RANKS_SHARE = 0.51


@dataclass
class PlacementConfig:
    mode: str = setting("colocated", among=("colocated", "separate"))
    """Whether ranks take turns with the actors on the same cores and GPUs, or have their own."""
    chains: int = setting(1, least=1)
    """The most domains whose experts train at once. Each has its own actors and ranks, so fewer may fit."""


@dataclass(frozen=True)
class Placement:
    chains: int
    actor: Resources
    rank: Resources


def gpus_for_ray(config: PlacementConfig, device: str) -> list[str]:
    """Of this machine's. The main process uses the first, and when placed separately has it alone."""
    if device != "cuda":
        return []
    numbers = ",".join(map(str, range(torch.cuda.device_count())))
    return os.environ.get("CUDA_VISIBLE_DEVICES", numbers).split(",")[config.mode == "separate" :]


def place(
    config: PlacementConfig, rollout: RolloutConfig, learner: LearnerConfig, nodes: Sequence[Resources], on_gpu: bool
) -> Placement:
    """`nodes` has what each of Ray's nodes offers."""
    # Chains would overwrite each other's weights on a shared server, or race for shares of the ranks' GPUs.
    alone = rollout.vllm.urls or (on_gpu and learner.ranks > 1 and config.mode == "colocated")
    for chains in range(1 if alone else config.chains, 1, -1):
        try:
            return _fit(chains, config.mode == "separate", rollout, learner, nodes, on_gpu)
        except InputError:
            continue
    return _fit(1, config.mode == "separate", rollout, learner, nodes, on_gpu)


def _fit(
    chains: int,
    separate: bool,
    rollout: RolloutConfig,
    learner: LearnerConfig,
    nodes: Sequence[Resources],
    on_gpu: bool,
) -> Placement:
    actors, ranks = chains * rollout.actors, chains * learner.ranks if learner.ranks > 1 else 0
    gpus, share = int(sum(node.gpus for node in nodes)), 0.0
    if on_gpu and not rollout.vllm.urls:
        if (free := gpus - ranks * separate) < 1:
            raise InputError(f"rollout.actors: no GPU is left for them: Ray has {gpus}, and the learner takes {ranks}")
        room = 0.999 - _RANKS_SHARE * bool(ranks and not separate)
        share = int(1000 * room / -(-actors // free)) / 1000
    rank = Resources(learner.cpus_per_rank * separate, on_gpu * (1.0 if separate else _RANKS_SHARE))
    left = [[node.cpus, node.gpus] for node in nodes]
    for _ in range(ranks):
        if not (node := next((node for node in left if node[0] >= rank.cpus and node[1] >= on_gpu), None)):
            raise InputError(f"learner.ranks: {ranks} do not fit; {_offered(nodes)}")
        node[:] = node[0] - rank.cpus, node[1] - on_gpu
    # An actor that needs a GPU can use only the cores beside one.
    hosts = [cpus for (cpus, _), node in zip(left, nodes, strict=True) if not share or node.gpus]
    if sum(cpus // known(rollout.cpus_per_actor) for cpus in hosts) < actors:
        raise InputError(
            f"rollout.actors: {actors} of {rollout.cpus_per_actor} CPUs each do not fit; {_offered(nodes)}"
        )
    return Placement(chains, Resources(known(rollout.cpus_per_actor), share), rank)


def _offered(nodes: Sequence[Resources]) -> str:
    return f"Ray's nodes have {', '.join(f'{node.cpus:g} CPUs and {node.gpus:g} GPUs' for node in nodes)}"
