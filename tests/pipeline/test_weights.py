"""Where a whole run keeps its weights."""

import gc
import weakref

import pytest

from ninefold.pipeline import runner
from ninefold.pipeline.checks.preflight import prepare
from ninefold.rl.models.policy import Policy
from ninefold.rl.models.storage.store import ModelStore
from ninefold.rl.training.learners.local import LocalModel
from support.files import read_jsonl
from support.runs import ONE_CELL, compose

SHORT = [*ONE_CELL, "wandb.mode=disabled", "sft.steps=2", "rl.steps=1", "warmup.steps=1", "mopd.steps=2"]


def test_a_stages_model_is_freed_before_the_next_is_loaded(local_actors, monkeypatch, tmp_path):
    policies = []
    create = LocalModel.__init__

    def watched(model, policy, teachers):
        assert not any(earlier() for earlier in policies)
        policies.append(weakref.ref(policy))
        create(model, policy, teachers)

    monkeypatch.setattr(LocalModel, "__init__", watched)
    monkeypatch.setattr("ninefold.rl.training.learners.local._WORTH_COLLECTING", 0)
    plan = prepare(compose(*SHORT, "stages=[sft,experts]", f"run_dir={tmp_path}"))
    gc.disable()
    try:
        runner.run(plan)
    finally:
        gc.enable()
    assert len(policies) == 8


def test_with_ranks_the_driver_loads_no_model_in_any_stage(long_trial, ray_instance, monkeypatch, tmp_path):
    for owner, method in [(ModelStore, "load"), (ModelStore, "save_whole"), (Policy, "__init__")]:
        monkeypatch.setattr(owner, method, lambda *_, **__: pytest.fail("the driver touched weights"))
    words = ["learner.ranks=2", "lora.rank=2", "stages=[sft,experts,average,warmup,mopd]", f"run_dir={tmp_path}"]
    words += ["rollout.routing_replay=true", "probe.times=0", "eval.greedy=false", "eval.tasks=2", "rl.prompts=4"]
    rows = runner.run(prepare(compose(*SHORT, *words)))
    steps = [step for step in read_jsonl(tmp_path / "metrics.jsonl") if "engine_gap" in step]
    assert max(step["engine_gap"] for step in steps) < 0.05
    assert {row["model"] for row in rows} == {"sft", "expert", "average", "warmup", "student", "export"}
    assert all(row["kl"] > 0 for row in rows if row["model"] == "student" and row["harness"] == "seen")
    assert (tmp_path / "export/model.safetensors").exists()
