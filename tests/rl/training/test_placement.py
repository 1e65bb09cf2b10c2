import os
from collections import Counter
from dataclasses import replace

import pytest
import torch

from ninefold.core.cluster import Cluster, RayConfig, RayNode
from ninefold.core.errors import InputError
from ninefold.rl.rollout.worker import RolloutConfig
from ninefold.rl.training.learners.base import LearnerConfig
from ninefold.rl.training.nodes import Node, device_of
from ninefold.rl.training.placement import Device, PlacementConfig, place


def placed(nodes, mode="colocated", chains=1, actors=2, cpus=1, ranks=1, vllm=False, **options):
    nodes = [node if isinstance(node, Node) else Node(*node) for node in nodes]
    rollout = RolloutConfig(actors, cpus)
    rollout.vllm.urls = ["http://127.0.0.1:1"] * actors * vllm
    config = PlacementConfig(mode, chains)
    return place(config, rollout, LearnerConfig(ranks), nodes, device_of(nodes, "auto"), **options)


def joined(*nodes):
    return [Node(cpus, gpus, ray=RayNode(f"n{id}", "", cpus, gpus, 0)) for id, (cpus, gpus) in enumerate(nodes)]


def picture(placement):
    """Each device in use, as `node.gpu:` or `node:` and the initials of its processes."""
    words = []
    for device, processes in placement.by_device().items():
        name = f"{device.node}" if device.gpu is None else f"{device.node}.{device.gpu}"
        words.append(f"{name}:{''.join(process.role[0] for process in processes)}")
    return " ".join(words)


@pytest.mark.parametrize(
    ("nodes", "wanted", "expected"),
    [
        # With ranks, the driver has no GPU.
        ([(64, 3)], {"ranks": 3, "actors": 3}, "0:d 0.0:ra 0.1:ra 0.2:ra"),
        ([(64, 2)], {"ranks": 2, "actors": 4}, "0:d 0.0:raa 0.1:raa"),
        ([(64, 4)], {"ranks": 2, "actors": 2}, "0:d 0.0:ra 0.1:ra"),
        ([(64, 4)], {"ranks": 2, "actors": 5}, "0:d 0.0:ra 0.1:ra 0.2:aa 0.3:a"),
        ([(64, 4)], {"ranks": 2, "actors": 4, "mode": "separate"}, "0:d 0.0:r 0.1:r 0.2:aa 0.3:aa"),
        ([(64, 2)], {"ranks": 2, "mode": "separate", "vllm": True}, "0:daa 0.0:r 0.1:r"),
        # A lone learner is in the driver, and so is a judge's model.
        ([(64, 1)], {}, "0.0:daa"),
        ([(64, 2)], {"actors": 3}, "0.0:da 0.1:aa"),
        ([(64, 2)], {"mode": "separate"}, "0.0:d 0.1:aa"),
        ([(64, 2)], {"ranks": 2, "local_llm": True}, "0.0:dra 0.1:ra"),
        ([(64, 4)], {"ranks": 2, "mode": "separate", "local_llm": True}, "0.0:d 0.1:r 0.2:r 0.3:aa"),
        # A head with no GPU, or with none that it can keep from Ray.
        (joined((0, 0), (8, 2)), {}, "0:d 1.0:ra 1.1:a"),
        (joined((8, 2)), {"mode": "separate"}, "0:d 0.0:r 0.1:aa"),
        ([Node(0, 1), *joined((8, 1))], {"mode": "separate"}, "0.0:d 1.0:aa"),
        (joined((0, 0), (8, 2), (8, 2)), {"ranks": 3, "mode": "separate"}, "0:d 1.0:r 1.1:r 2.0:r 2.1:aa"),
        # An actor needs cores beside its GPU.
        (joined((1, 2), (8, 2)), {"ranks": 4, "actors": 4}, "0:d 0.0:ra 0.1:r 1.0:raa 1.1:ra"),
        # On CPUs.
        ([(2, 0), (2, 0)], {"ranks": 2}, "0:dar 1:ar"),
        ([(2, 0), (2, 0)], {"ranks": 2, "mode": "separate"}, "0:drr 1:aa"),
    ],
)
def test_each_process_has_its_device(nodes, wanted, expected):
    placement = placed(nodes, **wanted)
    assert picture(placement) == expected

    # Every bundle has room for all that Ray is asked to put in it, and the nodes for their bundles.
    asked = {"cpus": Counter(), "gpus": Counter()}
    for role in ("actor",) if placement.learner_in_driver else ("actor", "rank"):
        resources = placement.resources(role)
        for index in resources.bundles:
            asked["cpus"][index] += resources.cpus
            asked["gpus"][index] += resources.gpus
    bundles = placement.bundles()
    for index, bundle in enumerate(bundles):
        assert asked["cpus"][index] == bundle.cpus
        assert bool(asked["gpus"][index]) == bundle.gpus >= asked["gpus"][index]
    assert sum(bundle.gpus for bundle in bundles) <= sum(node.gpus for node in placement.nodes) - (
        placement.driver_keeps_gpu
    )


def test_colocated_chains_keep_to_their_own_gpus():
    placement = placed([(64, 5)], chains=3, ranks=2, actors=2)
    assert placement.chains == 2
    chains = {device: {each.chain for each in processes} for device, processes in placement.by_device().items()}
    assert [chains[Device(0, gpu)] for gpu in range(4)] == [{0}, {0}, {1}, {1}]


@pytest.mark.parametrize(("cpus", "chains"), [(2, 1), (5, 2), (64, 3)])
def test_as_many_chains_run_at_once_as_fit(cpus, chains):
    assert placed([(cpus, 0)], chains=3).chains == chains


def test_precision_follows_the_nodes_that_run_the_model():
    head = Node(0, fast_bf16=frozenset())
    old = Node(8, 2, fast_bf16=frozenset({"cpu"}))
    assert placed([head, Node(8, 2), old], ranks=2).precision("auto") == "bf16"
    assert placed([head, Node(8, 2), old], ranks=3).precision("auto") == "fp32"
    assert placed([head, replace(old, gpus=0)], ranks=2).precision("auto") == "bf16"
    assert placed([head, replace(old, gpus=0)], ranks=1).precision("auto") == "fp32"


@pytest.mark.parametrize(
    ("nodes", "wanted", "key"),
    [
        ([(2, 0)], {"actors": 3}, "rollout.actors"),
        ([(3, 0), (3, 0)], {"actors": 3, "cpus": 2}, "rollout.actors"),
        ([(3, 0)], {"mode": "separate", "ranks": 2}, "rollout.actors"),
        ([(64, 4)], {"ranks": 5}, "learner.ranks"),
        ([(64, 4)], {"mode": "separate", "ranks": 4}, "rollout.actors"),
        ([(64, 1)], {"mode": "separate"}, "rollout.actors"),
        ([(1, 4), (64, 0)], {}, "rollout.actors"),
    ],
)
def test_what_ray_would_wait_on_for_ever_is_refused(nodes, wanted, key):
    with pytest.raises(InputError, match=f"^{key}"):
        placed(nodes, **wanted)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs the three logical GPUs of a machine with none")
@pytest.mark.parametrize(("mode", "chains"), [("colocated", 1), ("separate", 1), ("colocated", 3)])
def test_ray_gives_each_process_the_gpu_of_its_bundle(ray_instance, request, mode, chains):
    if (mode, chains) != ("colocated", 1):
        request.getfixturevalue("long_trial")

    class Resident:
        def gpu(self):
            return os.environ["CUDA_VISIBLE_DEVICES"]

    # They take no cores, so that the test needs none.
    (node,) = ray_instance.nodes()
    nodes = [Node(0), Node(1, node.gpus, ray=node)]
    learner = LearnerConfig(2 if chains == 1 else 1, cpus_per_rank=0)
    placement = place(PlacementConfig(mode, chains), RolloutConfig(2 if chains == 1 else 1, 0), learner, nodes, "cuda")
    assert placement.chains == chains

    with Cluster(RayConfig(), bundles=placement.bundles()) as cluster:

        def start(process):
            return cluster.spawn(Resident, (), placement.resources(process.role, process.chain), process.number)

        # The actors come first, which is when Ray would pack them on one GPU.
        gpus = {}
        for role in ("actor", "rank"):
            started = {process: start(process) for process in placement.processes if process.role == role}
            seen = cluster.wait([each.gpu.remote() for each in started.values()], 120)
            gpus.update(zip(started, seen, strict=True))
            if role == "actor":
                actors = started
        pairs = {(process.device, gpu) for process, gpu in gpus.items()}
        assert len(pairs) == len({device for device, _ in pairs}) == len({gpu for _, gpu in pairs}) >= 2
        assert set(gpus.values()) <= {"3", "5", "6"}

        process, lost = actors.popitem()
        cluster.kill(lost)
        replacement = start(process)
        assert cluster.wait([replacement.gpu.remote()], 120) == [gpus[process]]
    groups = ray_instance.connect().util.placement_group_table()
    assert {group["state"] for group in groups.values()} == {"REMOVED"}
