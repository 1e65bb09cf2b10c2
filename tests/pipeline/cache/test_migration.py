"""Run folders that the first release wrote."""

import functools
import json
import re
import tarfile
from dataclasses import replace

import pytest

import ninefold as api
from ninefold.cli.commands.show import ShowConfig, show
from ninefold.evaluation.report.page import ReportConfig, write_report
from ninefold.pipeline import runner
from ninefold.pipeline.cache import migration, versions
from ninefold.pipeline.graph import StageGraph
from ninefold.pipeline.run_folder.pruning import PruneConfig, prune
from ninefold.pipeline.workers import cluster_for, open_workers
from support.files import ROOT
from support.runs import command, smoke_plan

EFFORTS = ("max", "high", "low")
GENERAL = {
    "budgets-general",
    *(f"{kind}-general-{effort}" for kind in ("expert", "trajectories") for effort in EFFORTS),
}
AFTER_THE_EXPERTS = {"warmup", "mopd", "export"}


@pytest.fixture
def released(tmp_path):
    def unpack(name):
        archive = ROOT.parent / "shared" / "released" / f"{name}.tar.xz"
        if not archive.exists():
            pytest.skip(f"the released run folder ../shared/released/{archive.name} is absent")
        with tarfile.open(archive) as file:
            file.extractall(tmp_path, filter="data")
        return tmp_path / name

    return unpack


@pytest.fixture
def same_grader(monkeypatch):
    """As if the question grader had not been fixed, which leaves the general experts valid too."""
    monkeypatch.delitem(versions.GRADERS, "reasoning")


def plan_in(run_dir, **changes):
    return replace(smoke_plan(), config=replace(smoke_plan().config, run_dir=str(run_dir), **changes))


def to_train(plan):
    """The stages that a run would build, apart from evaluations."""
    planned = runner.check(plan).stages.missing
    return {name for name, is_built in planned.items() if is_built and not name.startswith("eval-")}


def contents(run_dir):
    return {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()}


def edit(path, change):
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))


def test_report_show_and_eval_read_them(released, local_actors):
    finished = released("finished")
    assert "student" in write_report(ReportConfig(str(finished))).read_text()
    assert len(show(ShowConfig(str(finished)))) == 9
    assert show(ShowConfig(str(released("interrupted")), stage="warmup"))
    words = ["experiment=smoke", "grid.domains=[general]", "grid.efforts=[max]", "rollout.actors=1"]
    assert {row["n"] for row in api.evaluate(*words, f"model={finished / 'export'}")} == {3, 4}


def test_only_what_a_fix_touches_is_trained_again(released, tmp_path):
    run_dir = released("finished")
    before = contents(run_dir)
    assert to_train(plan_in(run_dir)) == GENERAL | AFTER_THE_EXPERTS
    assert to_train(plan_in(tmp_path / "new", reuse=str(run_dir))) == GENERAL | AFTER_THE_EXPERTS
    assert contents(run_dir) == before


def test_an_old_stage_is_checked_before_it_is_taken(released, same_grader):
    run_dir = released("finished")
    stages = run_dir / "stages"
    (next(stages.glob("expert-agents-low-*/model")) / "README.md").write_text("A user's card.")
    assert to_train(plan_in(run_dir)) == {"export"}
    assert to_train(plan_in(run_dir, mopd=replace(smoke_plan().config.mopd, r_max=1.0))) == {"mopd", "export"}

    metrics = next(stages.glob("expert-agents-low-*/metrics.jsonl"))
    metrics.write_text(metrics.read_text().replace('"crashed": 0', '"crashed": 1'))
    next(stages.glob("expert-coding-low-*/model/model.safetensors")).write_text("damaged")
    low = {f"{kind}-{domain}-low" for kind in ("expert", "trajectories") for domain in ("agents", "coding")}
    assert to_train(plan_in(run_dir)) == low | AFTER_THE_EXPERTS

    edit(stages / "last_config.json", lambda last: last["keys"].update(precision="fp64"))
    assert "sft" in to_train(plan_in(run_dir))


def test_an_interrupted_stage_goes_on_from_its_checkpoint(released, same_grader, local_actors, caplog, monkeypatch):
    run_dir = released("interrupted")
    plan = plan_in(run_dir, wandb=replace(smoke_plan().config.wandb, mode="disabled"))
    caplog.set_level("INFO", "ninefold")
    recipe, cache = runner.recipe_and_cache(plan)
    assert cache.plan(recipe.graph).stages["mopd"].state == "to resume"
    graph = StageGraph()
    graph.add([recipe.graph.stages["mopd"]])
    with open_workers(plan, cluster_for(plan)) as workers:
        graph.run(functools.partial(runner.obtain_stage, cache), [workers])
    assert (caplog.text.count("already done"), "Going on from step 1." in caplog.text) == (23, True)
    assert len(list(run_dir.glob("stages/mopd-*"))) == len(list(run_dir.glob("stages/mopd-*/stage.json"))) == 1


def test_prune_leaves_an_old_folder_whole(released, same_grader):
    run_dir = released("finished")
    assert "Freed 0.2 MB." in prune(PruneConfig(str(run_dir)))
    assert to_train(plan_in(run_dir)) == {"export"}


def test_an_old_secret_is_not_shown_and_its_change_redoes_nothing():
    now = migration._Key("envs.own", {"url": "https://me:new-pass@host/x", "api_key": "new", "mode": "b", "n": 2})
    old = {"url": "https://me:old-pass@host/x", "api_key": "old", "mode": "old-secret", "n": 1}
    assert list(migration._compare(now, old, "")) == ["envs.own.mode has changed", "envs.own.n: 1 -> 2"]


def test_an_old_configs_secret_is_neither_printed_nor_kept(released, monkeypatch, caplog):
    run_dir = released("interrupted")
    secrets = {"envs.own.reward.phrase": "open sesame", "judge.url": "https://me:hunter2@host/v1"}
    edit(run_dir / "stages/last_config.json", lambda last: last["keys"].update(secrets))
    monkeypatch.setattr(runner, "obtain_stage", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        runner.run(plan_in(run_dir))
    assert "envs.own.reward.phrase" in caplog.text
    assert not re.search("sesame|hunter2", caplog.text + (run_dir / "stages/last_config.json").read_text())


@pytest.mark.parametrize("name", ["finished", "interrupted"])
def test_the_same_command_finishes_it_and_nothing_old_is_lost(released, name, tmp_path, long_trial):
    run_dir = released(name)
    before = contents(run_dir)
    words = ["run", "experiment=smoke", f"run_dir={name}", "wandb.mode=disabled"]
    done = command(*words, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    statuses = dict(re.findall(r"\[\d+/42\] ([\w-]+)(.*)", done.stderr))
    for stage, status in statuses.items():
        if any(path.parent.name[:-13] == stage for path in before):
            assert re.match(r": (already done|redone, because .*(was fixed|its input))", status), stage
    assert {statuses[stage] for stage in ("sft", "expert-agents-low", "expert-coding-low")} == {": already done"}
    assert "the reasoning grader was fixed" in statuses["expert-general-max"]
    after = contents(run_dir)
    for path, data in before.items():
        if "stages" in path.parts:
            assert after[path] == data or path.name == "last_config.json"
        else:
            assert any(other.startswith(data) for other in after.values()), path
    assert command(*words, cwd=tmp_path).stderr.count("already done") == 42
