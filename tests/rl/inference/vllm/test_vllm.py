"""Against a server that follows vLLM's protocol; with `--vllm URL DIR`, against a real one."""

import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from fake_vllm import FakeVllm

from ninefold.core.errors import InputError, RunError
from ninefold.rl.inference.engine import GenerationRequest
from ninefold.rl.inference.vllm.client import VllmClient
from ninefold.rl.inference.vllm.engine import VllmEngine
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.models.storage.base import from_pretrained
from ninefold.rl.rollout.weight_sync import DiskWeightSync, write_served
from ninefold.rl.training.learners.local import LocalModel
from support.files import read_jsonl
from support.models import make_policy
from support.runs import ONE_CELL, renderer

CONTEXT = list(range(40, 80))


@pytest.fixture
def fake(tmp_path):
    write_served(tmp_path / "base", make_policy("qwen3_moe", renderer().vocabulary_size, precision="fp32"), renderer())
    with FakeVllm(tmp_path / "base") as server:
        yield server
        server.shutdown()


@pytest.fixture
def served(request, tmp_path):
    real = request.config.getoption("--vllm")
    url, folder = real or (request.getfixturevalue("fake").url, str(tmp_path / "base"))
    base = from_pretrained(folder)
    policy = Policy(PolicySpec(base.config, base.renderer.vocabulary_size, False))
    model = LocalModel(policy)
    sync = DiskWeightSync(tmp_path / "served", base.renderer)

    def engine_on(weights, stop_ids=()):
        policy.load(weights)
        model.version += 1
        engine = VllmEngine(VllmClient(url, 120), stop_ids, 4)
        engine.update_weights(sync.put(model.publish()), model.version)
        return engine

    # A real server multiplies in bf16.
    return SimpleNamespace(url=url, base=base, policy=policy, engine_on=engine_on, tolerance=0.5 if real else 1e-4)


def complete(engine, request):
    engine.submit(request)
    while not (done := engine.step()):
        pass
    return done[0]


def test_log_probabilities_are_the_learners_at_the_same_temperature(served):
    VllmClient(served.url, 120).check(256, served.base.renderer.vocabulary_size)
    done = complete(served.engine_on(served.base.weights()), GenerationRequest(0, CONTEXT, 8, 0, 0.7))
    (own,) = served.policy.logprobs([TrainingSample(CONTEXT + done.tokens, range(40, 48))], 0.7)
    assert done.logprobs == pytest.approx(own.tolist(), abs=served.tolerance)
    assert done.versions == [1] * 8


def test_new_weights_take_effect_on_a_prompt_that_was_cached(served):
    weights, request = served.base.weights(), GenerationRequest(0, CONTEXT, 4, 0, 1.0)
    uniform = pytest.approx([-math.log(served.base.renderer.vocabulary_size)] * 4, abs=1e-3)
    assert complete(served.engine_on(weights), request).logprobs != uniform
    silenced = weights | {"model.norm.weight": torch.zeros_like(weights["model.norm.weight"])}
    assert complete(served.engine_on(silenced), request).logprobs == uniform


def test_a_stop_token_ends_a_completion_and_is_part_of_it(served):
    weights, request = served.base.weights(), GenerationRequest(0, CONTEXT, 4, 0, 0.0)
    first = complete(served.engine_on(weights), request).tokens[0]
    assert complete(served.engine_on(weights, [first]), request).tokens == [first]


def test_an_abort_returns_every_request_with_what_it_has(served):
    engine = served.engine_on(served.base.weights())
    for id in range(1, 7):
        engine.submit(GenerationRequest(id, CONTEXT, 8 if id == 1 else 400, id, 1.0))
    while not engine.step():
        pass
    rest = engine.abort()
    assert [completion.id for completion in rest] == [2, 3, 4, 5, 6]
    assert all(len(completion.logprobs) == len(completion.tokens) < 400 for completion in rest)
    assert any(completion.tokens for completion in rest)
    assert len(complete(engine, GenerationRequest(0, CONTEXT, 2, 0, 1.0)).tokens) == 2


@pytest.mark.parametrize(
    ("setting", "advice"), [("dev_mode", "VLLM_SERVER_DEV_MODE"), ("processed", "--logprobs-mode")]
)
def test_a_server_that_was_started_wrongly_is_refused(fake, setting, advice):
    setattr(fake, setting, False)
    with pytest.raises(InputError, match=advice):
        VllmClient(fake.url, 120).check(256, 32)


def test_a_server_that_goes_away_stops_the_run_with_its_address(fake):
    fake.shutdown()
    fake.server_close()
    with pytest.raises(RunError, match=fake.url):
        complete(VllmEngine(VllmClient(fake.url, 120), (), 1), GenerationRequest(0, CONTEXT, 2, 0, 1.0))


def test_every_stage_samples_on_a_server(ninefold, local_actors):
    words = ["experiment=smoke", *ONE_CELL, "rl.prompts=2", "rl.samples=2", "mopd.prompts=2", "budget.tasks=2"]
    words += ["wandb.mode=disabled", "sft.steps=2", "eval.tasks=2", "probe.times=0", "trajectories.per_expert=2"]
    assert ninefold("check", *words, "save_base=base")[0] == 0
    with FakeVllm("base") as server:
        status, _, errors = ninefold("run", *words, "run_dir=run", f"rollout.vllm.urls=[{server.url}]")
        server.shutdown()
    assert status == 0, errors
    gaps = [m["engine_gap"] for m in read_jsonl(Path("run/metrics.jsonl")) if "engine_gap" in m]
    assert 0 < max(gaps) < 0.1
    assert not Path("run/stages/served").exists()
