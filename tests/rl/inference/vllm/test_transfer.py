"""Bringing weights to servers, and never sampling under any others."""

import functools
import sys
import threading

import pytest
import torch
from safetensors.torch import load_file

from ninefold.core.cluster import Resources
from ninefold.core.errors import RunError
from ninefold.rl.inference.vllm import transfer
from ninefold.rl.inference.vllm.checks import check_servers
from ninefold.rl.inference.vllm.client import VllmClient, VllmConfig
from ninefold.rl.inference.vllm.weights import served_chunks, served_model
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.models.storage.base import from_pretrained
from ninefold.rl.models.storage.store import ModelStore
from ninefold.rl.rollout.buffer import PauseCondition
from ninefold.rl.rollout.heartbeat import Heartbeat
from ninefold.rl.rollout.vllm_worker import VllmWorker, make_ready
from ninefold.rl.rollout.weight_sync import BroadcastWeightSync, DiskWeightSync, write_served
from ninefold.rl.rollout.worker import RolloutConfig
from ninefold.rl.training.learners.base import LearnerConfig
from ninefold.rl.training.learners.local import LocalModel
from ninefold.rl.training.learners.sharded import LearnerGroup, ShardedBackend
from support.gloo_group import GlooGroup
from support.models import make_policy, model_config, random_weights
from support.runs import renderer

CONTEXT = list(range(40, 60))


def model(seed):
    """Its LM head has rows of padding, which the servers' lacks."""
    size = renderer().vocabulary_size
    return LocalModel(make_policy("qwen3_moe", size, seed, "fp32", head_rows=size + 7, weights_only=True))


def has(server, loaded):
    choice = server.complete(CONTEXT, 3, 1.0)
    (own,) = loaded.logprobs([TrainingSample(CONTEXT + choice["token_ids"], range(20, 23))])
    return choice["logprobs"]["token_logprobs"] == pytest.approx(own.tolist(), abs=1e-4)


def broadcast_to(fakes, folder, seconds=60):
    servers = [VllmClient(fake.url, seconds) for fake in fakes]
    return servers, BroadcastWeightSync(servers, functools.partial(GlooGroup.create, folder))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "kimi_linear"])
def test_the_chunks_hold_what_the_folder_does(family, tmp_path):
    policy = make_policy(family, 30, precision="bf16", head_rows=32)
    write_served(tmp_path / "served", policy, renderer())
    stored = load_file(tmp_path / "served/model.safetensors")
    chunks = list(served_chunks(policy, 10_000))
    assert sorted(name for chunk in chunks for name in chunk) == sorted(stored)
    for chunk in chunks:
        assert len(chunk) == 1 or sum(weight.nbytes for weight in chunk.values()) <= 10_000
        torch.testing.assert_close(chunk, {name: stored[name] for name in chunk}, rtol=0, atol=0)


def test_a_tied_head_is_served_as_a_weight_of_its_own():
    policy = Policy(PolicySpec(model_config("llama", tie_word_embeddings=True), 32, False))
    policy.load(random_weights(policy.spec.config))
    config, weights = served_model(policy)
    assert policy.spec.config.tie_word_embeddings and not config.tie_word_embeddings
    assert torch.equal(weights["lm_head.weight"], policy.parameters["model.embed_tokens.weight"])


def test_one_group_brings_each_version_to_every_server_once(start_fake, tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "_CHUNK_BYTES", 100_000)
    fakes = [start_fake(workers=2), start_fake()]
    servers, sync = broadcast_to(fakes, tmp_path)
    for loaded in (model(1), model(2)):
        assert not has(servers[0], loaded)
        assert sync.put(loaded.publish()) == sync.put(loaded.publish())
        assert all(has(server, loaded) for server in servers)
        sync.clear()
    routes = fakes[1].routes
    assert routes.count("/init_weight_transfer_engine") == 1
    assert routes.count("/update_weights") > routes.count("/start_weight_update") == 2


def test_a_restarted_server_stops_a_batch_and_gets_the_next_broadcast(start_fake, tmp_path):
    fakes = [start_fake(), start_fake()]
    servers, sync = broadcast_to(fakes, tmp_path)
    loaded = model(1)
    served = sync.put(loaded.publish())
    fakes[1].restart()
    with pytest.raises(RunError, match=f"{fakes[1].url} no longer has this run's weights"):
        make_ready(servers[1], served)
    make_ready(servers[1], sync.put(loaded.publish()))
    assert has(servers[1], loaded)


def test_an_actor_reloads_a_folder_for_a_restarted_server_and_discards_a_batch_that_spans_one(fake, tmp_path):
    server = VllmClient(fake.url, 60)
    loaded = model(1)
    served = DiskWeightSync([server], tmp_path, renderer()).put(loaded.publish())
    make_ready(server, served)
    # An actor is lost while its server is paused, and another takes its place.
    server.pause()
    make_ready(server, served)
    assert has(server, loaded)
    assert fake.routes.count("/collective_rpc") == 1

    fake.restart()
    make_ready(server, served)
    assert has(server, loaded)

    worker = VllmWorker(RolloutConfig(cpus_per_actor=torch.get_num_threads()), renderer(), {})
    worker._run_rollouts = lambda *_: fake.restart()
    with pytest.raises(RunError, match="What it sampled is discarded"):
        worker.run(served, 1, [], PauseCondition(), Heartbeat())


@pytest.mark.parametrize(
    ("fault", "seconds", "said"), [("refuses", 60, "out of memory"), ("hangs", 1, "timeout|timed")]
)
def test_a_failed_broadcast_stops_the_run_and_the_next_run_recovers(fake, tmp_path, fault, seconds, said):
    released = threading.Event()

    class Stuck(GlooGroup):
        def broadcast(self, buffer):
            released.wait()

        abort = staticmethod(released.set)

    def fail(**_):
        assert fault == "hangs", "out of memory"
        released.wait()

    loaded = model(1)
    fake._receive = fail
    sync = BroadcastWeightSync([VllmClient(fake.url, seconds)], functools.partial(Stuck.create, tmp_path))
    with pytest.raises(RunError, match=f"sending weights to vLLM by NCCL failed: .*({said})"):
        sync.put(loaded.publish())
    assert released.is_set()

    del fake._receive
    check_servers(VllmConfig([fake.url]), loaded.spec, 256)
    # For all that a check knows, the transfer is a live run's.
    assert VllmClient(fake.url, 60).is_changing_weights()
    (server,), sync = broadcast_to([fake], tmp_path)
    sync.put(loaded.publish())
    assert has(server, loaded)


def test_the_first_rank_broadcasts_for_a_sharded_learner(long_trial, ray_instance, fake, tmp_path, request):
    from ray import cloudpickle

    # The ranks cannot import from tests/.
    cloudpickle.register_pickle_by_value(sys.modules[GlooGroup.__module__])
    request.addfinalizer(lambda: cloudpickle.unregister_pickle_by_value(sys.modules[GlooGroup.__module__]))
    group = LearnerGroup(LearnerConfig(ranks=2), ray_instance, Resources(), "cpu", 300)
    request.addfinalizer(group.shutdown)
    (server,), sync = broadcast_to([fake], tmp_path)
    for seed in (1, 2):
        write_served(tmp_path / str(seed), model(seed).policy, renderer())
        base = from_pretrained(str(tmp_path / str(seed)))
        spec = PolicySpec(base.config, base.renderer.vocabulary_size, True, weights_only=True)
        sharded = ShardedBackend(group, ModelStore(base)).load(None, spec)
        sync.put(sharded.publish())
        assert has(server, sharded)
    assert fake.routes.count("/init_weight_transfer_engine") == 1
