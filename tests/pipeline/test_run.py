import itertools
import json
import re
import shutil

import pytest

from ninefold.pipeline.cache.folders import StageFolders
from support.files import read_jsonl, write_harbor_task, write_jsonl
from support.runs import ONE_CELL, command
from support.tasks import EMBEDDED, GENERATED, TINY, require

CELLS = list(itertools.product(("general", "agents", "coding"), ("max", "high", "low")))


def results(run_dir):
    return json.loads((run_dir / "results.json").read_text())


def test_results_have_a_row_for_every_model_and_cell(smoke):
    summary = results(smoke[0])
    kinds = [(model, "seen") for model in ("sft", "expert", "warmup", "student", "export")] + [("student", "held_out")]
    found = [((row["model"], row["harness"]), (row["domain"], row["effort"])) for row in summary["rows"]]
    assert sorted(found) == sorted(itertools.product(kinds, CELLS))
    assert summary["format"] == 1
    for row in summary["rows"]:
        assert row["ci"][0] <= row["score"] <= row["ci"][1]
        assert row["n"] == (3 if row["model"] in ("warmup", "export") or row["harness"] == "held_out" else 4)
        assert ("kl" in row) == (row["model"] in ("warmup", "student") and row["harness"] == "seen")
        assert ("frontier" in row) == (row["model"] != "sft")
        assert ("2" in row.get("frontier_pass_at", {})) == (row["model"] == "sft" and row["effort"] == "max")


def test_standard_output_is_the_table_and_progress_goes_to_standard_error(smoke):
    lines = [line for line in smoke[1].stdout.splitlines() if not line.startswith("* ")]
    assert lines[0].split()[-3:] == ["max", "high", "low"]
    assert [line.split()[-7] for line in lines[1:]] == ["sft", "expert", "student"] * 3
    assert "[42/42]" in smoke[1].stderr
    assert re.search(r"sft, step 30: loss \S+ █.{14}▁ \S+; held out: general \d", smoke[1].stderr)
    assert "Warning" not in smoke[1].stderr


def test_checkpoints_record_that_they_were_trained_with_qat(smoke):
    configs = [json.loads(path.read_text()) for path in smoke[0].glob("stages/*/model/config.json")]
    assert len(configs) > 9
    assert all(config["ninefold_quantization"] == {"weights": "mxfp4", "activations": "mxfp8"} for config in configs)


def test_the_cold_start_learns(smoke):
    losses = [m["loss"] for m in read_jsonl(smoke[0] / "metrics.jsonl") if m["stage"] == "sft" and "loss" in m]
    assert losses[-1] < losses[0] / 3


@pytest.mark.parametrize("stage", ["expert", "mopd"])
def test_paused_groups_are_trained_a_step_later(smoke, stage):
    steps = [m for m in read_jsonl(smoke[0] / "metrics.jsonl") if m["stage"].startswith(stage) and "groups_paused" in m]
    assert max(step["groups_paused"] for step in steps) > 0
    assert max(step["staleness/max"] for step in steps) == 1


def test_a_rerun_skips_every_stage(ninefold, progress_log, smoke, tmp_path):
    shutil.copytree(smoke[0], tmp_path / "run", symlinks=True)
    status, output, _ = ninefold("run", "experiment=smoke", "run_dir=run", "wandb.mode=disabled")
    assert progress_log.text.count("already done") == 42
    assert (status, output) == (0, smoke[1].stdout)


def test_changing_one_domains_schedule_redoes_only_what_depends_on_it(smoke, tmp_path, long_trial):
    shutil.copytree(smoke[0], tmp_path / "run", symlinks=True)
    done = command("run", "experiment=smoke", "run_dir=run", "domains.coding.experts.high.tau=0.8", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    before, after = results(smoke[0])["stages"], results(tmp_path / "run")["stages"]
    redone = {name for name in before if before[name]["folder"] != after[name]["folder"]}
    own = {
        f"{kind}-coding-{effort}" for kind in ("expert", "trajectories", "eval-expert") for effort in ("high", "low")
    }
    assert "expert-coding-high" in redone
    assert "domains.coding.experts.high.tau: 1.0 -> 0.8" in done.stderr
    (old,) = (tmp_path / "run/kept").glob("*/results.json")
    assert json.loads(old.read_text()) == results(smoke[0])
    assert redone <= own | {"warmup", "mopd", "export", "eval-warmup", "eval-student", "eval-export"}
    assert all((tmp_path / "run" / "stages" / stage["folder"]).is_dir() for stage in before.values())


def test_two_seeds_make_two_run_folders(tmp_path, long_trial):
    done = command("run", "--multirun", "experiment=smoke", "seed=1,2", *ONE_CELL, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    weights = [(tmp_path / f"runs/smoke-{seed}/export/model.safetensors").read_bytes() for seed in (1, 2)]
    assert weights[0] != weights[1]


@pytest.mark.parametrize("option", ["fast_path=false", "rollout.routing_replay=true lora.rank=2 learner.ranks=2"])
def test_every_stage_runs_with(option, command_line, long_trial, ray_instance, tmp_path):
    words = ["experiment=smoke", "run_dir=run", *ONE_CELL, "wandb.mode=disabled", *option.split()]
    status, _, errors = command_line("run", *words)
    assert status == 0, errors
    gaps = [m["engine_gap"] for m in read_jsonl(tmp_path / "run/metrics.jsonl") if "engine_gap" in m]
    assert 0 <= max(gaps) < 0.05


def test_chains_that_train_at_once_give_the_same_student(tmp_path, long_trial):
    for chains in (1, 2):
        words = [f"run_dir={chains}", f"placement.chains={chains}", "rollout.actors=1"]
        done = command("run", "experiment=smoke", *words, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        stages = sorted(StageFolders(tmp_path / str(chains)).finished(), key=lambda stage: stage.finished)
        overlaps = [b.finished - b.seconds < a.finished - 0.2 for a, b in itertools.pairwise(stages)]
        assert any(overlaps) == (chains > 1)
    assert len({(tmp_path / name / "export/model.safetensors").read_bytes() for name in "12"}) == 1


def test_every_coding_family_goes_through_every_stage(tmp_path, long_trial):
    names = [name for name in GENERATED if name not in EMBEDDED]
    for name in names:
        require(name)
    for number in range(8):
        write_harbor_task(tmp_path / "tasks" / str(number), word=f"word{number}")
    domains = {name: {"env": name, "sft_batch": 1, "max_tokens": 8, "experts": {"max": {"steps": 1}}} for name in names}
    (tmp_path / "experiment").mkdir()
    own = {"defaults": ["smoke", "_self_"], "domains": domains}
    (tmp_path / "experiment/own.yaml").write_text(f"# @package _global_\n{json.dumps(own)}")
    words = ["--config-dir", ".", "experiment=own", "run_dir=run", "rollout.actors=1", "wandb.mode=disabled"]
    words += ["~domains.general", "~domains.agents", "data.coding=tasks", "grid.efforts=[max]"]
    words += ["max_context=4096", "sft.steps=1"]
    words += ["budget.tasks=1", "budget.samples=2", "rl.prompts=1", "rl.samples=2", "trajectories.per_expert=1"]
    words += ["mopd.steps=1", "mopd.samples=1", "probe.times=0", "eval.tasks=1", "eval.greedy=false"]
    done = command("run", *words, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    steps = [m for m in read_jsonl(tmp_path / "run/metrics.jsonl") if m["stage"].startswith("expert-")]
    assert {step["stage"]: step["crashed"] for step in steps} == {
        f"expert-{name}-max": 0 for name in ["coding", *names]
    }


def test_a_mix_goes_through_every_stage_with_a_judge_and_a_teacher(tmp_path, endpoint, long_trial):
    """The briefs have no references, so all that the cold start learns of writing is the teacher's."""

    def reply(request):
        asked = request["messages"][-1]["content"]
        if "Reply with only" in asked:
            return f"A: {len(request['messages'][1]['content']) % 5 + 1}" + ", B: 3" * ("B: score" in asked)
        return "Hello."

    endpoint.reply = reply
    write_jsonl(tmp_path / "briefs.jsonl", [{"brief": f"Greet guest {n}."} for n in range(60)])
    mix = {name: {} for name in EMBEDDED if name not in TINY} | {"writing": {"weight": 6, "file": "briefs.jsonl"}}
    general = {"mix": mix, "levels": [1], "sft_levels": [1], "sft_batch": 1, "max_reply_tokens": None, "counts": "all"}
    own = {"defaults": ["smoke", "_self_"], "domains": {"general": general}, "max_context": 2048}
    own |= {role: {"model": "big", "url": endpoint.url} for role in ("judge", "teacher")}
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/own.yaml").write_text(f"# @package _global_\n{json.dumps(own)}")
    words = ["--config-dir", ".", "experiment=own", "run_dir=run", *ONE_CELL, "sft.steps=20", "teacher.episodes=8"]
    done = command("run", *words, "budget.tasks=48", "rl.prompts=24", "rl.samples=2", "eval.tasks=12", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    steps = [m for m in read_jsonl(tmp_path / "run/metrics.jsonl") if m["stage"].startswith("expert") and "tau" in m]
    assert {key.split("/")[1] for step in steps for key in step if key.startswith("env/")} == set(mix)
    assert sum(step["judge/verdicts"] for step in steps) > 0
    assert {step["judge/unreadable"] + step["crashed"] for step in steps} == {0}
    assert "Hello." in command("show", "run_dir=run", "stage=teacher-general", cwd=tmp_path).stdout


def test_eval_scores_the_export(ninefold, local_actors, smoke):
    words = [f"model={smoke[0] / 'export'}", "eval.samples=2", "price.output=2", "quant=mxfp4", "rollout.actors=1"]
    status, output, errors = ninefold("eval", "experiment=smoke", *words)
    assert status == 0, errors
    printed = {tuple(words[:3]): float(words[-2]) for words in map(str.split, output.splitlines()[1:])}
    assert list(printed) == [(*cell, harness) for cell in CELLS for harness in ("seen", "held_out")]
    assert all(0 <= tokens <= 32 for tokens in printed.values())
    heading, *_, last = (line.split() for line in output.splitlines())
    assert {"pass@1", "pass@2", "loss", "malformed", "repeated"} <= set(heading)
    assert (heading[-3], float(last[-3])) == ("cost", pytest.approx(2e-6 * float(last[-2]), rel=0.02))


@pytest.mark.parametrize(("words", "count"), [((), 9), (("domain=coding", "effort=low", "count=2"), 2)])
def test_show_prints_trajectories(ninefold, smoke, words, count):
    _, output, _ = ninefold("show", f"run_dir={smoke[0]}", *words)
    assert sum(line.startswith("=== ") for line in output.splitlines()) == count
    assert "has a bug. Fix it" in output
