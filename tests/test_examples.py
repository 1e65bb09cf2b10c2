"""Each example, with `smoke`'s model and step counts."""

import json
import subprocess
import sys

from support.files import ROOT, read_jsonl
from support.runs import as_a_user, command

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


def example(name, *words, cwd):
    done = subprocess.run([sys.executable, EXAMPLES / name, *words], capture_output=True, **as_a_user(cwd))
    assert done.returncode == 0, done.stderr
    return done.stdout


def stages(run_dir):
    return list(json.loads((run_dir / "results.json").read_text())["stages"])


def test_an_environment_and_a_harness_module_reach_the_actors(tmp_path):
    (tmp_path / "mine.py").write_text((ROOT / "tests/own_code.py").read_text())
    words = ["--config-dir", EXAMPLES, "experiment=lock", "grid.domains=[locks]", "grid.efforts=[max,low]", *CUT]
    words += [f"domains.locks.experts.{effort}.steps=1" for effort in ("max", "low")]
    words += ["+harness.modules.steps._target_=mine.Pedometer", "sft.steps=2", "stages=[sft,experts]"]
    done = command("run", *words, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "its solver passes, doing nothing fails, and snapshots restore" in done.stderr
    run = tmp_path / "runs/lock-0"
    assert [step["crashed"] for step in read_jsonl(run / "metrics.jsonl") if "tau" in step] == [0, 0]
    assert f"[{len(stages(run))}/{len(stages(run))}]" in done.stderr
    assert sorted(path.parent.name for path in run.glob("experts/*/config.json")) == ["locks-low", "locks-max"]
    assert not (run / "export").exists()
    shown = command("show", f"run_dir={run}", cwd=tmp_path).stdout
    assert all(words in shown for words in ("Open locker", "Your calls are counted."))


def test_rl_on_a_csv(smoke, tmp_path):
    words = [EXAMPLES / "questions.csv", f"model={smoke[0] / 'export'}", "rl.steps=1", "eval.tasks=4"]
    words += ["domains.general.max_tokens=16", "wandb.mode=disabled"]
    lines = example("rl_on_a_csv.py", *words, cwd=tmp_path).splitlines()
    assert [line.partition(":")[0] for line in lines] == ["base", "expert", "export"]
    assert stages(tmp_path / "runs/csv-0")[:3] == ["base", "expert-general-max", "export"]


def test_merging_two_checkpoints(smoke, tmp_path):
    folders = [smoke[0] / name for name in ("export", "experts/general-low", "experts/coding-max")]
    words = [*CUT, *ONE_STEP, "domains.coding.mix.repair.max_tokens=16", "~domains.coding.mix.repository"]
    assert len(example("merge_checkpoints.py", *folders, *words, cwd=tmp_path).splitlines()) == 4
    run = tmp_path / "runs/merge-0"
    assert {step["stage"] for step in read_jsonl(run / "metrics.jsonl")} == {"warmup", "mopd", "results"}
    assert (run / "experts/coding-max/model.safetensors").read_bytes() == (
        folders[2] / "model.safetensors"
    ).read_bytes()


def test_using_the_export(smoke, tmp_path):
    question = "Work modulo 10. Let a = 3, b = a + 4. What is b?"
    assert "Answer: " in example("use_the_export.py", smoke[0] / "export", "low", question, cwd=tmp_path)
    prompts = json.loads((smoke[0] / "export/efforts.json").read_text())["system_prompts"]
    assert prompts["low"].endswith("\n\nBe as brief as you can.")
