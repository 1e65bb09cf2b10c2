"""Each example, with `smoke`'s model and step counts."""

import json
import runpy
import sys

import pytest
import torch

from support.files import ROOT, read_jsonl

EXAMPLES = ROOT / "examples"
CUT = ["budget.tasks=4", "budget.samples=2", "rl.prompts=2", "rl.samples=2", "eval.tasks=4", "probe.times=0"]
CUT += ["trajectories.per_expert=2", "warmup.steps=1", "mopd.steps=1", "mopd.prompts=2", "wandb.mode=disabled"]
CUT += ["harness.sampler.formats=[hermes]"]
CUT += [
    "harness.train=[sampled]",
    "max_context=512",
    "harness.sampler.modules=[]",
    "harness.sampler.edits=[exact]",
    "rollout.actors=1",
    "eval.greedy=false",
]
ONE_STEP = ["domains.general.experts.max.steps=1", "domains.general.max_tokens=16"]


@pytest.fixture
def example(monkeypatch, capsys, tmp_path, local_actors):
    """Runs a script of examples/ in this process, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(name, *words):
        monkeypatch.setattr(sys, "argv", [name, *map(str, words)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def stages(run_dir):
    return list(json.loads((run_dir / "results.json").read_text())["stages"])


def test_an_environment_and_a_harness_module_reach_the_actors(
    command_line, ray_instance, progress_log, monkeypatch, tmp_path
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_modules.py").write_text((ROOT / "tests/own_code.py").read_text())
    words = ["--config-dir", str(EXAMPLES), "experiment=lock", "grid.domains=[locks]", "grid.efforts=[max,low]", *CUT]
    words += [f"domains.locks.experts.{effort}.steps=1" for effort in ("max", "low")]
    words += ["+harness.modules.steps._target_=my_modules.Pedometer", "sft.steps=2", "stages=[sft,experts]"]
    status, _, errors = command_line("run", *words)
    assert status == 0, errors
    assert "its solver passes, doing nothing fails, and snapshots restore" in progress_log.text
    run = tmp_path / "runs/lock-0"
    assert [step["crashed"] for step in read_jsonl(run / "metrics.jsonl") if "tau" in step] == [0, 0]
    assert f"[{len(stages(run))}/{len(stages(run))}]" in progress_log.text
    assert sorted(path.parent.name for path in run.glob("experts/*/config.json")) == ["locks-low", "locks-max"]
    assert not (run / "export").exists()
    _, shown, _ = command_line("show", f"run_dir={run}")
    assert all(words in shown for words in ("Open locker", "Your calls are counted."))


@pytest.mark.parametrize(
    ("ranks", "needs"), [(1, ["local_actors"]), (2, ["long_trial", "ray_instance"])], ids=["one process", "two ranks"]
)
def test_a_loss_of_your_own_trains_against_a_simulated_user(command_line, request, monkeypatch, tmp_path, ranks, needs):
    for fixture in needs:
        request.getfixturevalue(fixture)
    monkeypatch.setattr(sys, "path", list(sys.path))
    words = ["--config-dir", str(EXAMPLES), "experiment=booking", f"learner.ranks={ranks}", "rollout.actors=1"]
    words += ["rl.loss._target_=gmpo.gmpo", "rl.epochs=2", "+rl.loss.arguments.clip=0.01", "rl.partial.share=0.5"]
    words += ["sft.steps=40", "sft.optim.warmup_steps=0", "rl.steps=3", "eval.tasks=4", "probe.times=0"]
    status, _, errors = command_line("run", *words, "wandb.mode=disabled", "scratch.layers=1")
    assert status == 0, errors
    steps = [step for step in read_jsonl(tmp_path / "runs/booking-0/metrics.jsonl") if "tau" in step]
    assert [step["crashed"] for step in steps] == [0] * 3
    for metric in ("grad_norm", "clip_fraction", "groups_paused", "reward/people"):
        assert max(step.get(metric, 0) for step in steps) > 0, metric
    assert len((EXAMPLES / "gmpo.py").read_text().splitlines()) < 25


def test_rl_on_a_csv(example, smoke, tmp_path):
    words = [EXAMPLES / "questions.csv", f"model={smoke[0] / 'export'}", "rl.steps=1", "eval.tasks=4"]
    words += ["domains.general.max_tokens=16", "wandb.mode=disabled"]
    lines = example("rl_on_a_csv.py", *words).splitlines()
    assert [line.partition(":")[0] for line in lines] == ["base", "expert", "export"]
    assert stages(tmp_path / "runs/csv-0")[:3] == ["base", "expert-general-max", "export"]


def test_merging_two_checkpoints(example, smoke, tmp_path):
    folders = [smoke[0] / name for name in ("export", "experts/general-low", "experts/coding-max")]
    words = [*CUT, *ONE_STEP, "domains.coding.max_tokens=16"]
    assert len(example("merge_checkpoints.py", *folders, *words).splitlines()) == 4
    run = tmp_path / "runs/merge-0"
    assert {step["stage"] for step in read_jsonl(run / "metrics.jsonl")} == {"warmup", "mopd", "results"}
    assert (run / "experts/coding-max/model.safetensors").read_bytes() == (
        folders[2] / "model.safetensors"
    ).read_bytes()


def test_using_the_export(example, smoke):
    question = "Work modulo 10. Let a = 3, b = a + 4. What is b?"
    torch.manual_seed(0)
    assert "Answer: " in example("use_the_export.py", smoke[0] / "export", "low", question)
    prompts = json.loads((smoke[0] / "export/efforts.json").read_text())["system_prompts"]
    assert prompts["low"] == "Be as brief as you can."
