"""Where the actors and the learner's ranks go. Ray would leave one that fits nowhere waiting for ever."""

import contextlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ninefold.core.cluster import Resources
from ninefold.core.errors import InputError
from ninefold.core.settings import not_none, setting
from ninefold.rl.rollout.worker import RolloutConfig
from ninefold.rl.training.learners.base import LearnerConfig

# Over a half, so that no two ranks land on one GPU.
_RANKS_SHARE = 0.51


@dataclass
class PlacementConfig:
    """How the rollout actors and the learner share the machines."""

    mode: str = setting("colocated", choices=("colocated", "separate"))
    """Whether ranks take turns with the actors on the same cores and GPUs, or have their own."""
    chains: int = setting(1, at_least=1)
    """The most stages that run at once, up to one for each domain. Each has its own actors and ranks, so fewer may
    fit."""


@dataclass(frozen=True)
class Placement:
    """How many stages run at once, and what each actor and each rank asks Ray for."""

    chains: int
    actor: Resources
    rank: Resources


def gpus_for_ray(config: PlacementConfig, device: str) -> list[str]:
    """Return this machine's GPUs that Ray may use. When placed separately, the main process has the first alone."""
    if device != "cuda":
        return []
    numbers = ",".join(map(str, range(torch.cuda.device_count())))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", numbers).split(",")
    return visible[1:] if config.mode == "separate" else visible


def place(
    config: PlacementConfig, rollout: RolloutConfig, learner: LearnerConfig, nodes: Sequence[Resources], on_gpu: bool
) -> Placement:
    """Fit as many chains as possible on Ray's nodes. Raises InputError if not even one fits."""
    separate = config.mode == "separate"
    # Chains would overwrite each other's weights on a shared server, or race for shares of the ranks' GPUs.
    must_be_alone = rollout.vllm.urls or (on_gpu and learner.ranks > 1 and not separate)
    for chains in range(1 if must_be_alone else config.chains, 1, -1):
        with contextlib.suppress(InputError):
            return _fit(chains, separate, rollout, learner, nodes, on_gpu)
    return _fit(1, separate, rollout, learner, nodes, on_gpu)


def _fit(
    chains: int,
    separate: bool,
    rollout: RolloutConfig,
    learner: LearnerConfig,
    nodes: Sequence[Resources],
    on_gpu: bool,
) -> Placement:
    actors = chains * rollout.actors
    ranks = chains * learner.ranks if learner.ranks > 1 else 0
    actor_gpus = _gpu_share(actors, ranks, separate, nodes) if on_gpu and not rollout.vllm.urls else 0.0
    actor = Resources(not_none(rollout.cpus_per_actor), actor_gpus)
    rank_gpus = 1.0 if separate else _RANKS_SHARE
    rank = Resources(learner.cpus_per_rank if separate else 0, rank_gpus if on_gpu else 0.0)

    # However small a rank's share, no other rank can have its GPU.
    taken = Resources(rank.cpus, 1 if on_gpu else 0)
    left = list(nodes)
    for _ in range(ranks):
        fitting = [index for index, node in enumerate(left) if node.cpus >= taken.cpus and node.gpus >= taken.gpus]
        if not fitting:
            raise InputError(f"learner.ranks: {ranks} do not fit; {_offered(nodes)}")
        node = left[fitting[0]]
        left[fitting[0]] = Resources(node.cpus - taken.cpus, node.gpus - taken.gpus)

    # An actor that needs a GPU can use only the cores beside one.
    free_cpus = [free.cpus for free, node in zip(left, nodes, strict=True) if node.gpus or not actor.gpus]
    if sum(cpus // actor.cpus for cpus in free_cpus) < actors:
        raise InputError(
            f"rollout.actors: {actors} of {rollout.cpus_per_actor} CPUs each do not fit; {_offered(nodes)}"
        )
    return Placement(chains, actor, rank)


def _gpu_share(actors: int, ranks: int, separate: bool, nodes: Sequence[Resources]) -> float:
    """Return the fraction of a GPU that each actor asks for."""
    gpus = int(sum(node.gpus for node in nodes))
    free = gpus - ranks if separate else gpus
    if free < 1:
        raise InputError(f"rollout.actors: no GPU is left for them: Ray has {gpus}, and the learner takes {ranks}")
    room = 0.999 - _RANKS_SHARE if ranks and not separate else 0.999
    return int(1000 * room / math.ceil(actors / free)) / 1000


def _offered(nodes: Sequence[Resources]) -> str:
    return f"Ray's nodes have {', '.join(f'{node.cpus:g} CPUs and {node.gpus:g} GPUs' for node in nodes)}"
