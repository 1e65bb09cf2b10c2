import json
import random
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.study import VARIANTS
from ninefold.core.errors import InputError
from ninefold.pipeline.checks.match_cost import matched
from ninefold.pipeline.checks.preflight import prepare
from support.files import ROOT, read_jsonl
from support.runs import ONE_CELL, as_a_user, command, compose


@pytest.fixture
def recipe_run(tmp_path, monkeypatch):
    """Its experts cost 600 tokens, its warm-up 100 and its distillation 200."""
    costs = {"sft": (0, 9999), "expert-a-max": (300, 100), "expert-a-low": (150, 50), "trajectories-a-max": (40, 0)}
    costs |= {"warmup": (0, 60), "mopd": (100, 100)}
    stages = {name: {"sampled_tokens": one, "trained_tokens": other} for name, (one, other) in costs.items()}
    (tmp_path / "runs/tiny-0/stages").mkdir(parents=True)
    results = {"format": 1, "seconds": 1, "rows": [], "stages": stages}
    (tmp_path / "runs/tiny-0/results.json").write_text(json.dumps(results))
    monkeypatch.chdir(tmp_path)


def sizes(config):
    expert = config.domains["agents"].experts["max"].steps
    return expert, config.joint.steps, config.trajectories.per_expert, config.warmup.steps, config.mopd.steps


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ("joint", (50, 660, 200, 200, 85)),
        ("average", (75, None, 200, 200, 85)),
        ("trajectories_only", (50, None, 600, 600, 85)),
        ("no_warmup", (50, None, 200, 200, 128)),
        ("r_max_1", (50, None, 200, 200, 85)),
    ],
)
def test_a_baseline_is_given_the_tokens_of_the_stages_that_it_lacks(recipe_run, variant, expected):
    assert sizes(matched(compose(f"variant={variant}", experiment="tiny"))) == expected


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("variant=joint seed=1", "reuse: runs/tiny-1 is not a finished run"),
        ("match_cost=true", "match_cost: needs"),
        ("variant=joint stages=[sft]", "match_cost: .* no stage"),
    ],
)
def test_a_cost_that_cannot_be_matched_is_refused(recipe_run, words, named):
    with pytest.raises(InputError, match=named):
        matched(compose(*words.split(), experiment="tiny"))


def test_the_study_runs_every_variant_in_a_folder_of_its_own():
    assert sorted(path.stem for path in (ROOT / "configs/variant").iterdir()) == sorted(VARIANTS[1:])
    for name in VARIANTS[1:]:
        assert compose(f"variant={name}", "seed=3").run_dir == f"runs/smoke-{name}-3"


def test_one_harness_keeps_the_tokenizer_and_the_held_out_harnesses():
    one = prepare(compose("variant=one_harness", "grid.domains=[agents]"))
    many = prepare(compose("grid.domains=[agents]"))
    assert one.base.renderer.tokenizer.get_vocab() == many.base.renderer.tokenizer.get_vocab()

    def drawn(plan, **side):
        return [plan.rotation.draw(random.Random(seed), **side) for seed in range(20)]

    assert len(set(drawn(one))) == 1 < len(set(drawn(many)))
    assert drawn(one, held_out=True) == drawn(many, held_out=True)
    assert one.rotation.variants(drawn(one)[0], random.Random(0), 4) == drawn(one)[:1]


def test_baselines_reuse_the_recipes_stages(smoke, tmp_path, long_trial):
    words = [f"reuse={smoke[0]}", "stages=[sft,experts,joint,average]", "joint.steps=2", "wandb.mode=disabled"]
    done = command("run", "experiment=smoke", "run_dir=run", *words, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    lines = [line for line in done.stderr.splitlines() if line.startswith("[") and "already done" not in line]
    built = [line.split()[1].removesuffix(":") for line in lines]
    assert built == ["joint", "average", "export", "eval-joint", "eval-average", "eval-export"]
    run, results = tmp_path / "run", json.loads((tmp_path / "run/results.json").read_text())
    experts = [load_file(path) for path in run.glob("experts/*/model.safetensors")]
    (average,) = map(load_file, run.glob("stages/average-*/model/model.safetensors"))
    assert len(experts) == 9
    torch.testing.assert_close(average, {name: torch.stack([own[name] for own in experts]).mean(0) for name in average})
    steps = [step for step in read_jsonl(run / "metrics.jsonl") if step["stage"] == "joint" and "tau" in step]
    assert {"env/reasoning/score", "env/relay/score", "env/repair/score"} <= {key for step in steps for key in step}
    assert results["stages"]["joint"]["sampled_tokens"] == sum(step["sampled_tokens"] for step in steps) > 0
    assert {row["model"] for row in results["rows"] if row["harness"] == "held_out"} == {"joint", "average"}


def test_the_study_quantises_afterwards_with_no_more_training(tmp_path, long_trial):
    words = ["--experiment", "smoke", "--seeds", "1", "--variants", "quant_after", "no_quant", "--results", "kept"]
    user = as_a_user(tmp_path, PYTHONPATH=str(ROOT))
    subprocess.run([sys.executable, "-m", "benchmarks.study", *ONE_CELL, *words], check=True, **user)
    plain, after = (json.loads((tmp_path / f"kept/smoke-{n}-1.json").read_text()) for n in ("no_quant", "quant_after"))
    redone = [name for name, stage in after["stages"].items() if stage != plain["stages"][name]]
    assert redone == ["export", "eval-sft", "eval-expert-general-max", "eval-export"]
    assert after["rows"][0]["loss"] != plain["rows"][0]["loss"]
    exports = [(tmp_path / f"runs/smoke-{n}-1/export/config.json").read_text() for n in ("no_quant", "quant_after")]
    assert ["mxfp4" in text for text in exports] == [False, True]
