"""Against a server that follows vLLM's protocol; with `--vllm URL DIR`, against a real one."""

import functools
import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ninefold.core.errors import RunError
from ninefold.pipeline.checks.model_support import policy_spec
from ninefold.rl.inference.engine import GenerationRequest
from ninefold.rl.inference.vllm.checks import check_servers
from ninefold.rl.inference.vllm.client import VllmClient, VllmConfig, clients_for
from ninefold.rl.inference.vllm.engine import VllmEngine
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.models.storage.base import from_pretrained
from ninefold.rl.rollout.vllm_worker import make_ready
from ninefold.rl.rollout.weight_sync import BroadcastWeightSync, DiskWeightSync
from ninefold.rl.training.learners.local import LocalModel
from support.files import ROOT, read_jsonl
from support.gloo_group import GlooGroup
from support.runs import ONE_CELL, compose

CONTEXT = list(range(40, 80))
KEY = "sk-51e0b7a9c3"
# A group whose rewards are all equal is not trained on, and has no engine_gap.
UNEVEN_REWARD = """
def score(task, reply):
    return 1.0 if task["answer"] in reply.lower() else len(reply) % 7 / 20
"""


@pytest.fixture
def served(request, tiny_moe, tmp_path):
    """A server that takes weights by folder, or with the parameter `broadcast`, over gloo."""
    real = request.config.getoption("--vllm")
    url, folder = real or (request.getfixturevalue("fake").url, str(tiny_moe))
    (server,) = clients_for(VllmConfig([url]), 300)
    base = from_pretrained(folder, markers=False)
    policy = Policy(PolicySpec(base.config, base.renderer.vocabulary_size, False))
    model = LocalModel(policy)
    sync = DiskWeightSync([server], tmp_path / "served", base.renderer)
    if getattr(request, "param", None) == "broadcast":
        if real and "OverGloo" not in server.settings()["parallel_config"]["worker_extension_cls"]:
            pytest.skip("the server was not started as tests/support/vllm_over_gloo.py says")
        sync = BroadcastWeightSync([server], functools.partial(GlooGroup.create, tmp_path))

    def engine_on(weights, stop_ids=()):
        policy.load(weights)
        model.version += 1
        make_ready(server, sync.put(model.publish()))
        return VllmEngine(server, stop_ids, 4, model.version)

    # A real server multiplies in bf16.
    return SimpleNamespace(url=url, base=base, policy=policy, engine_on=engine_on, tolerance=0.5 if real else 1e-4)


def complete(engine, request):
    engine.submit(request)
    while not (done := engine.step()):
        pass
    return done[0]


@pytest.mark.parametrize("served", ["folder", "broadcast"], indirect=True)
def test_log_probabilities_are_the_learners_at_the_same_temperature(served):
    check_servers(VllmConfig([served.url]), served.policy.spec, 256)
    # No matrix is what the server started on.
    weights = served.base.weights()
    weights = {name: weight.roll(1, 0) if "embed" in name else 0.9 * weight for name, weight in weights.items()}
    done = complete(served.engine_on(weights), GenerationRequest(0, CONTEXT, 8, 0, 0.7))
    (own,) = served.policy.logprobs([TrainingSample(CONTEXT + done.tokens, range(40, 48))], 0.7)
    assert done.logprobs == pytest.approx(own.tolist(), abs=served.tolerance)
    assert done.versions == [1] * 8


@pytest.mark.parametrize("served", ["folder", "broadcast"], indirect=True)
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


def test_a_server_that_goes_away_stops_the_run_with_its_address(fake):
    fake.shutdown()
    fake.server_close()
    with pytest.raises(RunError, match=fake.url):
        complete(VllmEngine(VllmClient(fake.url, 120), (), 1), GenerationRequest(0, CONTEXT, 2, 0, 1.0))


def fresh_gaps():
    return [step["engine_gap"] for step in read_jsonl(Path("run/metrics.jsonl")) if "engine_gap" in step]


def test_every_stage_samples_on_a_server_and_quantises_as_it_does(ninefold, local_actors, start_fake, monkeypatch):
    words = ["experiment=smoke", *ONE_CELL, "rl.prompts=2", "rl.samples=2", "mopd.prompts=2", "budget.tasks=2"]
    words += ["wandb.mode=disabled", "sft.steps=2", "eval.tasks=2", "probe.times=0", "trajectories.per_expert=2"]
    words += ["precision=fp32", "rollout.vllm.key_variable=HANDLE"]
    assert ninefold("check", *words, "save_base=base")[0] == 0
    server = start_fake("base")
    server.key = KEY
    monkeypatch.setenv("HANDLE", KEY)
    status, output, errors = ninefold("run", *words, "run_dir=run", f"rollout.vllm.urls=[{server.url}]")
    assert status == 0, errors
    gaps = fresh_gaps()
    assert len(gaps) == 2
    assert 0 < max(gaps) < 1e-4
    assert not Path("run/stages/served").exists()
    assert KEY not in output + errors
    assert not [path for path in Path("run").rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]

    for folder in [*Path("run/stages").glob("mopd-*/model"), Path("run/export")]:
        declared = json.loads((folder / "config.json").read_text())["ninefold_quantization"]
        assert declared == {"weights": "mxfp4", "activations": "none"}
    assert "MXFP4 weights and unrounded activations" in Path("run/export/README.md").read_text()
    # A later run or evaluation follows the export, with no server.
    export = from_pretrained("run/export")
    assert policy_spec(compose(), export, "cpu").weights_only
    assert not policy_spec(compose("quant_activations=mxfp8"), export, "cpu").weights_only


def test_under_qat_a_real_server_samples_as_the_learner_scores(request, ninefold, local_actors, monkeypatch):
    """It serves what `save_base` writes for this model, with `--dtype float32`. The model is in the hub's cache."""
    url, _ = request.config.getoption("--vllm") or pytest.skip("it needs --vllm")
    words = ["experiment=rl", "model=HuggingFaceTB/SmolLM2-135M-Instruct", "quant=mxfp4"]
    words += [f"data.general={ROOT / 'examples/tickets.csv'}", "domains.general.max_tokens=48", "rl.steps=3"]
    words += [
        "rl.prompts=4",
        "rl.samples=4",
        "eval.tasks=1",
        "probe.times=0",
        "wandb.mode=disabled",
        "placement.lag=0",
        "precision=fp32",
    ]
    words += ["+envs.own.reward._target_=uneven_reward.score", "domains.general.env=own"]
    Path("uneven_reward.py").write_text(UNEVEN_REWARD)
    monkeypatch.syspath_prepend(Path.cwd())
    status, _, errors = ninefold("run", *words, "run_dir=run", f"rollout.vllm.urls=[{url}]")
    assert status == 0, errors
    gaps = fresh_gaps()
    assert len(gaps) == 3
    # With the LM head alone left as it was, two small updates made it 0.006.
    assert 0 < max(gaps) < 0.001
