"""Which process lies on which device of which node. It is plain data, worked out with no Ray and no GPU.

Each GPU in use is one bundle of a Ray placement group, so the layout holds whichever process starts first.
"""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ninefold.core.cluster import Resources
from ninefold.core.cluster.reservation import Bundle
from ninefold.core.errors import InputError
from ninefold.core.settings import not_none, setting
from ninefold.rl.rollout.worker import RolloutConfig
from ninefold.rl.training.learners.base import LearnerConfig
from ninefold.rl.training.nodes import Node

Role = Literal["driver", "rank", "actor"]


@dataclass
class PlacementConfig:
    """How the rollout actors and the learner share the machines."""

    mode: str = setting("colocated", choices=("colocated", "separate"))
    """Whether ranks take turns with the actors on the same cores and GPUs, or have their own."""
    chains: int = setting(1, at_least=1)
    """The most stages that run at once, up to one for each domain. Each has its own actors and ranks, so fewer may
    fit."""
    lag: int | None = setting(None, at_least=0, at_most=1)
    """With 1, sampling overlaps learning, and so is one update behind; in SFT, the actors may write demonstrations.
    With 0, they take turns. With null, it is 1 where the engines have their own devices: with `mode=separate`, or
    with vLLM."""


class Device(NamedTuple):
    """One GPU of a node, or with `gpu=None` its CPUs. Ray decides which of a node's GPUs each number is."""

    node: int
    gpu: int | None = None


class Process(NamedTuple):
    """One process of a run, and the device that it computes on."""

    role: Role
    device: Device
    chain: int = 0
    number: int = 0
    """Its place among its chain's ranks or actors."""
    cpus: float = 0
    """The cores that Ray keeps for it. A colocated rank has none, since it takes turns with the actors."""
    bundle: int | None = None


@dataclass(frozen=True)
class Placement:
    """A run's processes, laid out on its nodes. The first node is the driver's, and the first process the driver."""

    nodes: tuple[Node, ...]
    device: str
    """The kind of device that the learner runs on: cuda or cpu."""
    chains: int
    """How many stages run at once."""
    processes: tuple[Process, ...]
    driver_keeps_gpu: bool
    """Whether the driver's GPU is kept from Ray."""

    @property
    def driver(self) -> Process:
        return self.processes[0]

    @property
    def learner_in_driver(self) -> bool:
        """Whether each chain's learner is in the driver, and not on ranks."""
        return not any(process.role == "rank" for process in self.processes)

    def by_device(self) -> dict[Device, list[Process]]:
        """Return the processes on each device that has any, node by node."""
        devices = {process.device for process in self.processes}
        in_order = sorted(devices, key=lambda device: (device.node, device.gpu is not None, device.gpu))
        return {device: [each for each in self.processes if each.device == device] for device in in_order}

    def precision(self, name: str) -> str:
        """Resolve the `precision` setting. `auto` takes bf16 if every node that runs the model is fast at it."""
        if name != "auto":
            return name
        running = self.processes if self.learner_in_driver else self.processes[1:]
        on_device = [each.device for each in running if self.device == "cpu" or each.device.gpu is not None]
        return "bf16" if all(self.device in self.nodes[each.node].fast_bf16 for each in on_device) else "fp32"

    def bundles(self) -> list[Bundle]:
        """Return what Ray must reserve."""
        bundles = []
        for index in sorted({each.bundle for each in self.processes if each.bundle is not None}):
            members = [each for each in self.processes if each.bundle == index]
            device = members[0].device
            node = self.nodes[device.node].ray
            cpus = sum(each.cpus for each in members)
            bundles.append(Bundle(cpus, int(device.gpu is not None), node.id if node else None))
        return bundles

    def resources(self, role: Role, chain: int = 0) -> Resources:
        """Return what each of a chain's ranks or actors asks Ray for."""
        members = [each for each in self.processes if (each.role, each.chain) == (role, chain)]
        bundles = tuple(not_none(each.bundle) for each in members)
        share = 0.0
        if members[0].device.gpu is not None:
            most_on_a_gpu = max(Counter(each.bundle for each in self.processes[1:]).values())
            # Ray counts in ten-thousandths, and rounding up would leave the last process no room.
            share = math.floor(10_000 / most_on_a_gpu) / 10_000
        name = f"chain-{chain}-{role}" if self.chains > 1 else role
        return Resources(members[0].cpus, share, bundles, name)


def place(
    config: PlacementConfig,
    rollout: RolloutConfig,
    learner: LearnerConfig,
    nodes: Sequence[Node],
    device: str,
    *,
    local_llm: bool = False,
) -> Placement:
    """Lay out as many chains as fit on the nodes. Raises InputError, naming a key, if not even one does.

    The first node is the driver's. `local_llm` says that the driver runs a judge's or a teacher's model.
    """
    # Chains would overwrite each other's weights on a shared server.
    most = 1 if rollout.vllm.urls else config.chains
    for chains in range(most, 1, -1):
        with contextlib.suppress(InputError):
            return _Layout(config, nodes, device).fill(chains, rollout, learner, local_llm)
    return _Layout(config, nodes, device).fill(1, rollout, learner, local_llm)


class _Layout:
    """One attempt at a placement, with what is still free."""

    def __init__(self, config: PlacementConfig, nodes: Sequence[Node], device: str) -> None:
        self._separate = config.mode == "separate"
        self._nodes = tuple(nodes)
        self._device = device
        self._free_cpus = [node.cpus for node in nodes]
        self._free_gpus = [Device(index, gpu) for index, node in enumerate(nodes) for gpu in range(node.gpus)]
        self._processes: list[Process] = []
        self._bundles: dict[object, int] = {}

    def fill(self, chains: int, rollout: RolloutConfig, learner: LearnerConfig, local_llm: bool) -> Placement:
        on_gpu = self._device == "cuda"
        driver_node = self._nodes[0]
        # A GPU that a joined cluster has cannot be kept from it.
        can_keep_gpu = self._separate and driver_node.ray is None
        has_gpu_to_learn_on = driver_node.gpus > 0 and (can_keep_gpu or not self._separate)
        in_driver = learner.ranks == 1 and (has_gpu_to_learn_on or not on_gpu)
        driver_uses_gpu = on_gpu and driver_node.gpus > 0 and (in_driver or local_llm)
        driver = Process("driver", Device(0, 0 if driver_uses_gpu else None))
        self._processes.append(driver)
        keeps_gpu = driver_uses_gpu and can_keep_gpu
        if keeps_gpu:
            self._free_gpus.remove(driver.device)

        rank_cpus = learner.cpus_per_rank if self._separate else 0
        ranks = [] if in_driver else list(itertools.product(range(chains), range(learner.ranks)))
        # Colocated ranks on CPUs join the actors, and so are placed after them.
        if on_gpu or self._separate:
            for chain, number in ranks:
                self._add_rank(chain, number, rank_cpus, len(ranks))
        for number, chain in itertools.product(range(rollout.actors), range(chains)):
            self._add_actor(chain, number, rollout, chains * rollout.actors)
        if not (on_gpu or self._separate):
            for chain, number in ranks:
                actors = self._of("actor", chain)
                self._processes.append(actors[number % len(actors)]._replace(role="rank", number=number, cpus=0))
        return Placement(self._nodes, self._device, chains, tuple(self._processes), keeps_gpu)

    def _add_rank(self, chain: int, number: int, cpus: int, total: int) -> None:
        """Ranks fill one node before the next, since they exchange weights in every layer."""
        devices = self._with_cores(self._free_gpus if self._device == "cuda" else self._cpu_devices(), cpus)
        if not devices:
            raise InputError(f"learner.ranks: {total} do not fit; {self._offered()}")
        if devices[0].gpu is not None:
            self._free_gpus.remove(devices[0])
        self._add(Process("rank", devices[0], chain, number, cpus))

    def _add_actor(self, chain: int, number: int, rollout: RolloutConfig, total: int) -> None:
        cpus = not_none(rollout.cpus_per_actor)
        if self._device == "cuda" and not rollout.vllm.urls:
            devices = self._gpus_for_actor(chain)
            if not devices:
                raise InputError(f"rollout.actors: the learner leaves them no GPU; {self._offered()}")
        else:
            devices = sorted(self._cpu_devices(), key=lambda device: -self._free_cpus[device.node])
        devices = self._with_cores(devices, cpus)
        if not devices:
            raise InputError(f"rollout.actors: {total} of {cpus} CPUs each do not fit; {self._offered()}")
        self._add(Process("actor", devices[0], chain, number, cpus))

    def _gpus_for_actor(self, chain: int) -> list[Device]:
        """Return the GPUs that an actor may use, best first: its own ranks' if colocated, and those with no rank."""
        own = [] if self._separate else [rank.device for rank in self._of("rank", chain)]
        actors = Counter(each.device for each in self._processes if each.role == "actor")
        with_learner = {*own, self._processes[0].device}

        def load(device: Device) -> tuple[int, bool]:
            # A learner's GPU takes an actor before any other does, but is the last to take a second.
            return actors[device], actors[device] > 0 and device in with_learner

        return sorted(own + self._free_gpus, key=load)

    def _add(self, process: Process) -> None:
        # Processes on one GPU share a bundle, and any other has its own.
        owner = process if process.device.gpu is None else process.device
        bundle = self._bundles.setdefault(owner, len(self._bundles))
        self._free_cpus[process.device.node] -= process.cpus
        self._processes.append(process._replace(bundle=bundle))

    def _of(self, role: Role, chain: int) -> list[Process]:
        return [each for each in self._processes if (each.role, each.chain) == (role, chain)]

    def _cpu_devices(self) -> list[Device]:
        return [Device(index) for index in range(len(self._nodes))]

    def _with_cores(self, devices: Sequence[Device], cpus: int) -> list[Device]:
        """Keep the devices whose node has this many cores free. A node that offers none at all takes no work."""
        return [each for each in devices if self._nodes[each.node].cpus and self._free_cpus[each.node] >= cpus]

    def _offered(self) -> str:
        offered = f"the nodes have {', '.join(str(node) for node in self._nodes if node.cpus) or 'no CPUs'}"
        driver = self._processes[0].device
        is_kept = self._separate and driver.gpu is not None and self._nodes[0].ray is None and self._nodes[0].cpus
        return f"{offered}, and the driver keeps one GPU" if is_kept else offered
