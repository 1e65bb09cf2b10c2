import os

import pytest
import wandb

from ninefold.rl.training import tracking
from ninefold.rl.training.tracking import Tracker, WandbConfig
from support.wandb_files import offline_runs

ROWS = [
    {"model": "student", "domain": domain, "effort": "max", "harness": "seen", "score": score, "tokens": 9}
    for domain, score in (("general", 0.25), ("coding", 0.75))
]


@pytest.fixture
def variables(monkeypatch, tmp_path):
    """Sets wandb's variables for a session of its own, since it reads them once."""
    wandb.teardown()
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))

    def set_variables(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"WANDB_{name.upper()}", str(value))

    set_variables(mode="offline", error_reporting="false", silent="true")
    yield set_variables
    wandb.teardown()


def log_stage(run_dir, name="sft", settings=None, **config):
    run_dir.mkdir(parents=True, exist_ok=True)
    tracker = Tracker(WandbConfig("offline", **config), run_dir, None, settings or {})
    with tracker.stage(name) as log:
        log.step(1, {"loss": 1.0})
    return tracker


def test_wandbs_variables_are_honoured_and_a_config_key_wins(variables, tmp_path):
    variables(project="p", entity="e", run_group="g", name="n", tags="a,b", job_type="j", dir=tmp_path, run_id="mine")
    log_stage(tmp_path / "run").results(ROWS, changed=True)
    log_stage(tmp_path / "run", "mopd", project="own", entity="us")
    runs = {stage: run for stage, run, _, _ in offline_runs(tmp_path)}
    sft = runs["sft"]
    assert (sft.project, sft.entity, sft.run_group, sft.job_type, list(sft.tags)) == ("p", "e", "g", "j", ["a", "b"])
    assert sft.display_name.startswith("n/sft-")
    assert (runs["mopd"].project, runs["mopd"].entity) == ("own", "us")
    assert (runs["results"].run_id, len({run.run_id for run in runs.values()})) == ("mine", 3)


def test_a_sweeps_run_gets_the_results_and_each_stage_has_an_id_of_its_own(variables, tmp_path):
    variables(sweep_id="sweep", run_id="trial", project="swept")
    log_stage(tmp_path)
    log_stage(tmp_path, "mopd").results(ROWS, changed=False)
    runs = {stage: (run, history) for stage, run, history, _ in offline_runs(tmp_path)}
    trial, (final,) = runs["results"]
    assert (trial.run_id, trial.sweep_id, final["student/score"]) == ("trial", "sweep", 0.5)
    assert [runs[stage][0].sweep_id for stage in ("sft", "mopd")] == ["", ""]
    assert len({run.run_id for run, _ in runs.values()}) == 3
    assert {run.project for run, _ in runs.values()} == {"swept"}


def test_other_settings_and_other_folders_give_other_names(variables, tmp_path):
    log_stage(tmp_path / "a" / "run", settings={"lr": 1})
    log_stage(tmp_path / "a" / "run", settings={"lr": 2})
    log_stage(tmp_path / "b" / "run", settings={"lr": 1})
    runs = [run for parent in "ab" for _, run, _, _ in offline_runs(tmp_path / parent / "run")]
    assert len({run.display_name for run in runs}) == 3
    assert ({run.project for run in runs}, len({run.run_group for run in runs})) == ({"ninefold"}, 2)


@pytest.mark.parametrize(("seconds", "lines"), [(0, ["sft, step 2: loss 3 █▁ 2"]), (1000, [])])
def test_a_stage_that_goes_on_draws_one_curve_before_its_first_probe(tmp_path, monkeypatch, caplog, seconds, lines):
    monkeypatch.setattr(tracking, "_SECONDS_TO_FIRST_CURVE", seconds)
    with caplog.at_level("INFO"), Tracker(WandbConfig("disabled"), tmp_path, None, {}).stage("sft") as log:
        for step in log.progress(0, 3):
            log.step(step + 1, {"loss": 3 - step})
    assert caplog.messages == lines
