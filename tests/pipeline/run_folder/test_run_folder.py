"""What a rerun, and `ninefold prune`, do to a run folder."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import ninefold as api
from ninefold.core.errors import InputError
from ninefold.pipeline import runner
from ninefold.pipeline.run_folder import safeguards
from ninefold.pipeline.run_folder.pruning import PruneConfig, prune
from ninefold.rl.rollout import weight_sync
from ninefold.rl.training.checkpoints import CheckpointConfig, Checkpoints
from support.files import write_checkpoint
from support.runs import ONE_CELL, smoke_plan
from support.toy_runs import WEIGHTS, Toy, expected_weights, run_toy, without_reports

ALL = ["sft", "expert-general-max", "expert-general-low", "mopd", "export", "eval"]
USERS = {"README.md": "A card.", ".git/HEAD": "ref: main", "model.gguf": "converted"}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A finished toy run."""
    without_reports(monkeypatch)
    assert run_toy(tmp_path / "run") == ALL
    return tmp_path / "run"


def texts(folder, pattern):
    return sorted(path.read_text() for path in folder.glob(pattern))


def size(folder):
    return sum(path.lstat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("change", [{"price": 2.0}, {"student": 1}])
@pytest.mark.parametrize("pruned", [False, True])
def test_a_rerun_leaves_a_users_files_and_the_only_weights(run, change, pruned):
    (run / "export/.git").mkdir()
    for name, text in USERS.items():
        (run / "export" / name).write_text(text)
    for path in run.glob(f"stages/*/model/{WEIGHTS}") if pruned else ():
        path.unlink()
    toy = Toy(**change)
    built = run_toy(run, toy)
    assert {name: (run / "export" / name).read_text() for name in USERS} == USERS
    assert (run / "export" / WEIGHTS).read_text() == expected_weights(toy)["export"]
    if "price" in change:
        assert built == []
    else:
        assert expected_weights(Toy())["export"] in texts(run, f"stages/export-*/model/{WEIGHTS}")


def test_an_edit_of_the_export_stays_until_the_model_changes_and_is_then_kept(run):
    (run / "export/config.json").write_text("edited")
    run_toy(run, Toy(price=1.0))
    assert (run / "export/config.json").read_text() == "edited"
    run_toy(run, Toy(student=1))
    assert (run / "export/config.json").read_text() == "{}"
    assert texts(run, "kept/*/export/config.json") == ["edited"]


@pytest.mark.parametrize("name", ["results.json", "config.json", "metrics.jsonl", "report.html"])
def test_a_file_that_is_replaced_is_kept(run, name):
    (run / name).write_text("edited")
    run_toy(run, Toy(price=1.0))
    assert (run / name).read_text() != "edited"
    assert texts(run, f"kept/*/{name}") == ["edited"]


def test_a_copy_without_links_gets_the_retrained_experts(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy", symlinks=False)
    (copy / "experts/general-max/notes.txt").write_text("mine")
    shutil.copytree(copy / "experts/general-low", copy / "experts/favourite")
    run_toy(copy, Toy(expert=1))
    for name in ("general-max", "general-low"):
        assert (copy / "experts" / name / WEIGHTS).read_text() == expected_weights(Toy(expert=1))[f"expert-{name}"]
    assert (copy / "experts/general-max/notes.txt").read_text() == "mine"
    assert (copy / "experts/favourite" / WEIGHTS).read_text() == expected_weights(Toy())["expert-general-low"]


@pytest.mark.parametrize(
    ("pattern", "rebuilt"),
    [
        (f"stages/expert-general-low-*/model/{WEIGHTS}", ["expert-general-low"]),
        ("stages/eval-*/exams.json", ["eval"]),
        ("stages/mopd-*/stage.json", ["mopd"]),
        # There is another copy of each of these, or no need of it.
        (f"export/{WEIGHTS}", []),
        (f"stages/export-*/model/{WEIGHTS}", []),
        ("stages/expert-general-low-*/model/config.json", []),
        ("stages/sft-*/samples.jsonl", []),
        ("stages/sft-*/files.json", []),
    ],
)
def test_a_damaged_file_is_not_trusted(run, pattern, rebuilt, caplog):
    (path,) = run.glob(pattern)
    os.truncate(path, 1)
    caplog.set_level("INFO", "ninefold")
    assert run_toy(run) == rebuilt
    assert ("damaged" in caplog.text.replace(str(run), "")) == bool(rebuilt)
    expected = expected_weights(Toy())
    assert (run / "export" / WEIGHTS).read_text() == expected["export"]
    assert texts(run, "experts/general-low/*") == [expected["expert-general-low"], "{}"]


def test_pruned_weights_are_trained_again_only_when_they_are_needed(run):
    prune(PruneConfig(str(run), "export"))
    assert texts(run, f"**/{WEIGHTS}") == [expected_weights(Toy())["export"]]
    assert run_toy(run) == []
    assert run_toy(run, Toy(exam=1)) == ["eval"]
    assert run_toy(run, Toy(student=1)) == ALL


@pytest.mark.parametrize(
    ("keep", "current", "replaced"),
    [
        ("all", ALL[:5], ["mopd", "export"]),
        ("current", ALL[:5], []),
        ("experts", ["expert-general-max", "expert-general-low", "export"], []),
    ],
)
def test_prune_frees_what_keep_allows_and_says_so(run, ninefold, keep, current, replaced):
    toy = Toy(student=1)
    run_toy(run, toy)
    status, output, _ = ninefold("prune", f"run_dir={run}", f"keep={keep}")
    left = [expected_weights(toy)[name] for name in current] + [expected_weights(Toy())[name] for name in replaced]
    assert texts(run, f"stages/*/model/{WEIGHTS}") == sorted(set(left) - {expected_weights(toy)["export"]})
    assert (run / "export" / WEIGHTS).read_text() == expected_weights(toy)["export"]
    assert (status, "export/ has the same" in output, "keep=export would free" in output) == (0, True, True)
    assert run_toy(run, toy) == []


def test_prune_removes_the_actors_logs_only_when_asked_for_more_than_copies(run):
    (run / "logs").mkdir()
    names = {"actor-0.log", "chain-1-rank-2.log.1", "mine.log"}
    for name in names:
        (run / "logs" / name).write_text(name)
    prune(PruneConfig(str(run)))
    assert set(texts(run, "logs/*")) == names
    prune(PruneConfig(str(run), "current"))
    assert texts(run, "logs/*") == ["mine.log"]


def test_prune_keeps_the_experts_of_a_copy_that_lost_its_links(run):
    shutil.rmtree(run / "experts")
    prune(PruneConfig(str(run), "experts"))
    assert len(texts(run, f"stages/expert-*/model/{WEIGHTS}")) == 2


def test_prune_leaves_weights_that_a_users_link_leads_to(run):
    (sft,) = run.glob("stages/sft-*/model")
    (run / "cold_start").symlink_to(sft)
    prune(PruneConfig(str(run), "export"))
    assert (run / "cold_start" / WEIGHTS).exists()


def test_prune_keeps_the_only_copy_of_a_current_stages_weights_in_a_replaced_stage(run):
    (current,) = run.glob(f"stages/sft-*/model/{WEIGHTS}")
    shutil.copytree(current.parents[1], run / "stages" / f"sft-{'0' * 12}")
    manifest = run / "stages" / f"sft-{'0' * 12}" / "stage.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"finished": 0}))
    current.unlink()
    prune(PruneConfig(str(run), "current"))
    assert texts(run, f"stages/sft-*/model/{WEIGHTS}") == [expected_weights(Toy())["sft"]]


def test_prune_frees_working_files_and_copied_experts(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy", symlinks=False)
    (copy / "experts/general-low/notes.txt").write_text("mine")
    unfinished = copy / "stages" / f"mopd-{'0' * 12}"
    for step in (1, 2):
        write_checkpoint(Checkpoints(CheckpointConfig(), unfinished), step)
    served = copy / "stages/served" / ("0" * 16)
    served.mkdir(parents=True)
    (served / WEIGHTS).write_text("served")
    prune(PruneConfig(str(copy)))
    assert [path.name for path in unfinished.glob("checkpoints/*")] == ["step-000000002"]
    assert not served.exists()
    assert [(copy / "experts" / name).is_symlink() for name in ("general-max", "general-low")] == [True, False]
    assert run_toy(copy) == []


def test_prune_refuses_a_folder_in_use_and_gives_up_no_weights_of_an_unfinished_run(run, tmp_path):
    with safeguards.locked(run), pytest.raises(InputError, match="another process"):
        prune(PruneConfig(str(run)))
    with pytest.raises(KeyboardInterrupt), safeguards.recording_config(run, {}):
        raise KeyboardInterrupt
    with pytest.raises(InputError, match="keep: current is for a run that has finished"):
        prune(PruneConfig(str(run), "current"))
    with pytest.raises(InputError, match="has no stages/"):
        prune(PruneConfig(str(tmp_path)))


@pytest.mark.parametrize(
    "word",
    [
        "model=run/export",
        "model=run/experts/general-max",
        "model=link",
        "model=linked_files",
        "model=run",
        "domains.general.experts.max.model=run/experts/general-low",
        "judge.model=link",
        "teacher.model=run/../run/export/",
        "data.sft=run/metrics.jsonl",
        "domains.general.held_out=alias/results.json",
    ],
)
def test_a_run_that_would_replace_its_own_input_is_refused(run, ninefold, word):
    Path("link").symlink_to("run/experts/general-max")
    Path("alias").symlink_to("run")
    Path("linked_files").mkdir()
    Path("linked_files", WEIGHTS).symlink_to(run / "export" / WEIGHTS)
    before = {path: path.lstat().st_mtime_ns for path in run.rglob("*")}
    status, _, errors = ninefold("run", "experiment=smoke", "run_dir=alias", word)
    assert (status, f"{word.partition('=')[0]}: " in errors, "this run would replace" in errors) == (2, True, True)
    assert {path: path.lstat().st_mtime_ns for path in run.rglob("*")} == before


def test_a_run_may_start_from_one_of_its_stages_which_prune_then_leaves(run):
    (model,) = run.glob("stages/sft-*/model")
    safeguards.check_inputs(run, {"model": str(model)})
    with safeguards.recording_config(run, {"model": str(model)}):
        pass
    prune(PruneConfig(str(run), "export"))
    assert (model / WEIGHTS).exists()


def test_the_estimate_is_near_a_real_runs_size_and_counts_what_is_finished(smoke, tmp_path):
    def needs(run_dir):
        return runner.check(replace(smoke_plan(), config=replace(smoke_plan().config, run_dir=str(run_dir)))).disk

    assert needs(tmp_path).lasting == pytest.approx(size(smoke[0]) - size(smoke[0] / "wandb"), rel=0.15)
    assert needs(smoke[0]).lasting == 0


def test_a_run_that_cannot_fit_is_refused_before_it_trains(ninefold, monkeypatch):
    words = ["experiment=smoke", "run_dir=run", *ONE_CELL]
    assert "disk: the run adds about" in ninefold("check", *words)[1]
    assert not Path("run").exists()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2_000_000))
    status, _, errors = ninefold("run", *words)
    assert (status, "run_dir: the rest of this run takes about" in errors, "2.0 MB free" in errors) == (2, True, True)
    assert list(Path("run").glob("stages/*-*")) == []
    with pytest.raises(InputError, match="the rest of this run takes"):
        api.check(*words)


def test_save_base_is_written_whole_or_not_at_all(ninefold, tmp_path, monkeypatch):
    def fail(folder, *_):
        folder.mkdir()
        (folder / WEIGHTS).write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(weight_sync, "save_checkpoint", fail)
    status, _, errors = ninefold("check", "experiment=smoke", *ONE_CELL, "save_base=out/base")
    assert (status, "No space left" in errors, list(Path("out").iterdir())) == (2, True, [])
