"""Runs on hardware that this machine does not have: a cluster whose head has no GPU, and GPUs that fill up."""

import json
import os
from dataclasses import replace

import pytest
import torch

from ninefold.core.cluster import Cluster, RayNode
from ninefold.core.errors import InputError, RunError, gpu_memory_error
from ninefold.pipeline.checks.preflight import prepare
from ninefold.pipeline.workers import cluster_for, open_workers
from ninefold.rl.models.hardware import Hardware
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.rollout.actor_pool import ActorPool
from ninefold.rl.training import nodes
from ninefold.rl.training.learners.local import LocalLearner
from ninefold.rl.training.learners.sharded import LearnerGroup, ShardedBackend
from ninefold.rl.training.placement import Device
from support.pretrained import pretrained
from support.runs import ONE_CELL, compose

GB = 10**9


def machine(*gpus):
    return Hardware(gpus, 80 * GB if gpus else None, 500 * GB, frozenset({"cuda"} if gpus else ()))


@pytest.fixture
def on_cluster(monkeypatch):
    """Prepares a run for a cluster. A node is what Ray lists, as (CPUs, GPUs), and what PyTorch sees there."""

    def on_cluster(listed, seen, *words, driver=None, store=100 * GB):
        entries = [RayNode(f"n{id}", f"node-{id}", cpus, gpus, store) for id, (cpus, gpus) in enumerate(listed)]
        monkeypatch.setattr(Cluster, "connect", lambda _: pytest.fail("Ray was started"))
        monkeypatch.setattr(Cluster, "nodes", lambda _: entries)
        monkeypatch.setattr(Cluster, "run_on_each", lambda *_: seen)
        monkeypatch.setattr(nodes, "probe", lambda _: driver or seen[0])
        return prepare(compose(*ONE_CELL, "ray.address=auto", *words))

    return on_cluster


HEADLESS = ([(0, 0), (8, 2)], [machine(), machine("a", "b")])


def test_a_head_with_no_gpu_trains_on_the_workers_gpus(on_cluster, tmp_path, caplog):
    pretrained(tmp_path / "teacher")
    plan = on_cluster(*HEADLESS, f"teacher.model={tmp_path / 'teacher'}", "rollout.cache_megabytes=null", store=1000)
    assert (plan.spec.device, plan.spec.precision) == ("cuda", "bf16")
    assert (plan.placement.nodes[1].gpu_bytes, plan.placement.nodes[1].host_bytes) == (80 * GB, 500 * GB)
    assert [bundle.node for bundle in plan.placement.bundles()] == ["n1"]
    with cluster_for(plan) as cluster, open_workers(plan, cluster) as workers:
        assert isinstance(workers.backend, ShardedBackend)
    assert "teacher.model runs on the driver's CPUs" in caplog.text
    assert "Ray's object store on node-1 holds" in caplog.text


@pytest.mark.skipif(torch.cuda.is_available(), reason="the driver must have no GPU")
def test_a_driver_with_no_gpu_runs_every_stage_for_workers_that_have_them(
    long_trial, ray_instance, command_line, monkeypatch, tmp_path
):
    """To the driver the run is on CUDA, so it fails if it touches a device. Only the workers are told otherwise."""
    words = ["run", "experiment=smoke", f"run_dir={tmp_path / 'run'}", *ONE_CELL, "ray.address=auto", "precision=fp32"]
    words += ["rl.prompts=2", "mopd.prompts=2", "eval.tasks=2", "probe.tasks=2", "wandb.mode=disabled"]
    status, _, errors = command_line(*words)
    assert (status, "Ray lists 3 GPUs on 127.0.0.1, but PyTorch there sees 0" in errors) == (2, True)

    driver = os.getpid()
    seen = {True: machine(), False: machine("a", "b", "c")}
    monkeypatch.setattr(nodes, "probe", lambda _: seen[os.getpid() == driver])
    devices = set()

    def on_cpu(value):
        if isinstance(value, PolicySpec):
            devices.add(value.device)
            return replace(value, device="cpu")
        return "cpu" if isinstance(value, str) and value == "cuda" else value

    def tell_otherwise(kind, name):
        method = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *given: method(*map(on_cpu, given)))

    for kind, name in ((LearnerGroup, "__init__"), (LearnerGroup, "call"), (ActorPool, "start")):
        tell_otherwise(kind, name)
    status, _, errors = command_line(*words)
    assert (status, devices) == (0, {"cuda"}), errors
    assert {"sft", "mopd", "export"} <= json.loads((tmp_path / "run/results.json").read_text())["stages"].keys()


def test_a_gpu_that_is_hidden_from_ray_is_the_drivers(on_cluster):
    plan = on_cluster([(8, 1)], [machine("b")], "placement.mode=separate", driver=machine("a", "b"))
    assert plan.placement.learner_in_driver
    assert [process.device for process in plan.placement.processes] == [Device(0, 0), Device(1, 0)]


@pytest.mark.parametrize(
    ("cluster", "words", "message"),
    [
        (HEADLESS, ["fast_path=false"], "learner.ranks: with 1, this model learns in the driver"),
        (
            ([(0, 0), (8, 2)], [machine(), machine()]),
            [],
            "device: Ray lists 2 GPUs on node-1, but PyTorch there sees 0",
        ),
        (([(8, 0)], [machine()]), ["device=cuda"], "device: cuda was asked for, but no node"),
    ],
)
def test_a_cluster_that_cannot_train_on_its_gpus_is_refused(on_cluster, cluster, words, message):
    with pytest.raises(InputError, match=f"^{message}"):
        on_cluster(*cluster, *words)


def test_a_run_is_not_laid_out_before_its_nodes_have_joined(on_cluster):
    with pytest.raises(RunError, match=r"only 2 of ray\.nodes=3 joined"):
        on_cluster(*HEADLESS, "ray.nodes=3", "ray.wait_seconds=1e-9")


def test_device_cpu_leaves_a_clusters_gpus_alone(on_cluster):
    plan = on_cluster(*HEADLESS, "device=cpu")
    assert (plan.spec.device, plan.placement.learner_in_driver) == ("cpu", True)
    assert not any(bundle.gpus for bundle in plan.placement.bundles())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["ray.object_store_megabytes=1e9"], "this machine has only"),
        (["ray.object_store_megabytes=100", "scratch.width=2048", "scratch.expert_width=2048"], "is too small"),
    ],
)
def test_an_object_store_that_cannot_work_is_refused(words, message):
    with pytest.raises(InputError, match=f"^ray.object_store_megabytes: {message}"):
        prepare(compose(*ONE_CELL, *words))


@pytest.mark.parametrize(
    ("text", "is_memory"),
    [
        ("torch.AcceleratorError: CUDA error: out of memory", True),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 2 'out of memory'", True),
        ("RuntimeError: Triton Error [CUDA]: out of memory", True),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", False),
        ("RuntimeError: the sandbox is out of memory", False),
    ],
)
def test_each_librarys_way_of_running_out_is_known(text, is_memory):
    assert (gpu_memory_error("rank-0", text) is not None) == is_memory


def test_a_driver_that_runs_out_of_gpu_memory_says_so_and_goes_on_with_smaller_batches(
    command_line, local_actors, monkeypatch, tmp_path
):
    steps = []
    backward = LocalLearner.backward

    def backward_if_it_fits(self, *arguments):
        if len(steps) == 2 and self.policy.spec.micro_batch_tokens > 512:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has 3 MiB free.")
        steps.append(self.version)
        return backward(self, *arguments)

    monkeypatch.setattr(LocalLearner, "backward", backward_if_it_fits)
    words = ["run", "experiment=smoke", f"run_dir={tmp_path / 'run'}", *ONE_CELL, "stages=[sft]", "sft.steps=3"]
    words += ["probe.times=0", "wandb.mode=disabled", "eval.greedy=false", "eval.tasks=1"]
    status, _, errors = command_line(*words, "micro_batch_tokens=1024")
    assert (status, "Traceback" in errors) == (1, False)
    assert "the driver ran out of GPU memory (CUDA out of memory. Tried to allocate 20.00 MiB)" in errors
    assert "lower micro_batch_tokens" in errors
    assert command_line(*words, "micro_batch_tokens=512")[0] == 0
    assert steps == [0, 1, 2]
