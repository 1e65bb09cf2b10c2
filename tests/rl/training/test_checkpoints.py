import contextlib
import os
import shutil
import threading
from concurrent import futures
from pathlib import Path
from types import SimpleNamespace

import pytest

from ninefold.core import interrupts
from ninefold.core.background import in_background
from ninefold.core.errors import InputError, RunError
from ninefold.core.formats import StoredFormat
from ninefold.pipeline.run_folder import safeguards
from ninefold.rl.training import tracking
from ninefold.rl.training.checkpoints import CheckpointConfig, Checkpoints, clear
from ninefold.rl.training.resumption import Resumption
from ninefold.rl.training.rollout_cache import RolloutCache
from ninefold.rl.training.tracking import Tracker, WandbConfig
from support.episodes import finished_rollout, make_rollout
from support.files import read_jsonl, write_checkpoint

WEIGHTS = "learner-00000.safetensors"


def saved(stage, *steps, keep=2):
    checkpoints = Checkpoints(CheckpointConfig(keep=keep), stage)
    for step in steps:
        write_checkpoint(checkpoints, step)
    return checkpoints


def test_old_checkpoints_are_pruned(tmp_path):
    assert saved(tmp_path, 8, 9, 10, 11, keep=3).latest()[1]["step"] == 11
    assert sorted(int(path.name[5:]) for path in (tmp_path / "checkpoints").iterdir()) == [9, 10, 11]


@pytest.mark.parametrize("name", [WEIGHTS, "state.json", "sha256"])
def test_a_truncated_checkpoint_is_named_and_the_one_before_is_used(tmp_path, name, monkeypatch):
    warnings, checkpoints = [], saved(tmp_path, 1, 2)
    monkeypatch.setattr(
        "ninefold.rl.training.checkpoints._log.warning", lambda message, *values: warnings.append(message % values)
    )
    os.truncate((newest := checkpoints.latest()[0]) / name, 5)
    assert checkpoints.latest()[1]["step"] == 1
    assert f"{newest} is damaged" in warnings[0]
    assert (newest.with_suffix(".damaged") / WEIGHTS).exists()


def test_a_users_files_among_checkpoints_are_left(tmp_path):
    newest = saved(tmp_path, 1).latest()[0]
    shutil.copytree(newest, best := newest.with_name(f"{newest.name}-best"))
    (newest / "notes.txt").write_text("mine")
    assert saved(tmp_path).latest()[0] == newest
    assert saved(tmp_path, 2, 3, 4).latest()[1]["step"] == 4
    clear(tmp_path)
    left = {path for path in tmp_path.rglob("*") if path.is_file()}
    assert left == {newest / "notes.txt", best / WEIGHTS, best / "state.json", best / "sha256"}


def fill_the_disk(folder):
    return in_background(lambda: Path("/dev/full").write_bytes(b"weights"))


def resumption(checkpoints, start_saving):
    learner = SimpleNamespace(version=0, steps=9, start_saving=start_saving)
    return Resumption(checkpoints, SimpleNamespace(state_dict=dict), learner, SimpleNamespace(mark=list))


def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_whole(tmp_path):
    checkpoints = saved(tmp_path / "stages/sft", 1, keep=1)
    with pytest.raises(RunError, match="is full"), safeguards.locked(tmp_path), checkpoints:
        checkpoints.start_saving(2, {}, fill_the_disk)
    assert checkpoints.latest()[1]["step"] == 1
    assert [path.name for path in (tmp_path / "stages/sft/checkpoints").iterdir()] == ["step-000000001"]


def test_a_failed_write_stops_the_next_step_though_no_checkpoint_is_due(tmp_path):
    checkpoints = Checkpoints(CheckpointConfig(steps=2), tmp_path)
    points = resumption(checkpoints, fill_the_disk)
    with points.save_point(2):
        futures.wait([checkpoints._writing])
    with pytest.raises(OSError, match="No space left"):
        points.save_point(3).__enter__()


def test_a_stop_whose_checkpoint_fails_says_so_and_another_error_is_not_hidden(tmp_path, caplog):
    checkpoints = Checkpoints(CheckpointConfig(), tmp_path)
    with (
        pytest.raises(OSError, match="No space left"),
        checkpoints,
        resumption(checkpoints, fill_the_disk).save_point(1),
    ):
        raise interrupts.Interrupted(15)
    checkpoints.start_saving(2, {}, fill_the_disk)
    with pytest.raises(RunError, match="not finite"), checkpoints:
        raise RunError("not finite")
    assert "could not be written" in caplog.text


def test_a_step_goes_on_during_a_write_and_the_next_write_waits_for_it(tmp_path):
    first = futures.Future()

    def second(folder):
        assert (tmp_path / "checkpoints/step-000000001").exists()
        return in_background(list)

    with Checkpoints(CheckpointConfig(steps=1), tmp_path) as checkpoints:
        with resumption(checkpoints, lambda _: first).save_point(1):
            assert not list(tmp_path.glob("checkpoints/step-*"))
        threading.Timer(0.05, first.set_result, [None]).start()
        checkpoints.start_saving(2, {"step": 2}, second)
    assert checkpoints.latest()[1]["step"] == 2


@pytest.mark.parametrize("error", [None, RunError("lost"), interrupts.Interrupted(2), KeyboardInterrupt()], ids=repr)
def test_a_stage_waits_for_its_write_however_it_ends_but_for_a_second_signal(tmp_path, error):
    writing = futures.Future()
    waits = not isinstance(error, KeyboardInterrupt)
    with (
        pytest.raises(type(error)) if error else contextlib.nullcontext(),
        Checkpoints(CheckpointConfig(), tmp_path) as checkpoints,
    ):
        checkpoints.start_saving(1, {}, lambda _: writing)
        if waits:
            threading.Timer(0.05, writing.set_result, [None]).start()
        if error:
            raise error
    assert (tmp_path / "checkpoints/step-000000001").exists() == waits
    if not waits:
        writing.set_result(None)
        checkpoints.wait()


def test_a_checkpoint_from_a_later_version_is_refused_and_kept(tmp_path, monkeypatch):
    checkpoints = saved(tmp_path, 1)
    monkeypatch.setattr("ninefold.core.formats.CHECKPOINT", StoredFormat(0))
    with pytest.raises(InputError, match="newer version"):
        checkpoints.latest()
    assert list(tmp_path.glob("checkpoints/step-*"))


def test_a_run_folder_has_one_process_at_a_time(tmp_path):
    with safeguards.locked(tmp_path), pytest.raises(InputError, match="another process"):
        safeguards.locked(tmp_path).__enter__()
    with safeguards.locked(tmp_path):
        pass


def test_a_sampling_stage_samples_again_only_what_it_lost(tmp_path):
    sampled, done = [], [finished_rollout(group=group) for group in range(5)]
    fresh = [make_rollout(rollout.task, group=rollout.group) for rollout in done]

    def generate(batch):
        sampled.extend(rollout.group for rollout in batch)
        return [done[rollout.group] for rollout in batch]

    assert RolloutCache(tmp_path, 2, generate).generate(fresh) == done
    os.truncate(tmp_path / "checkpoints/batch-0-2-3.json", 9)
    assert RolloutCache(tmp_path, 2, generate).generate(fresh) == done
    assert sampled == [0, 1, 2, 3, 4, 2, 3, 4]


@pytest.mark.parametrize("broken", ["init", "log", "finish"])
def test_wandb_failing_stops_nothing(tmp_path, monkeypatch, broken):
    class Wandb:
        def __getattr__(self, name):
            return lambda *_, **__: 1 / 0 if name == broken else self

    monkeypatch.setattr(tracking, "_wandb", Wandb)
    with Tracker(WandbConfig("offline"), tmp_path, None, {}).stage("sft") as log:
        for step in (1, 2):
            log.step(step, {"loss": 1.0})
    assert [line["step"] for line in read_jsonl(tmp_path / "metrics.jsonl")] == [1, 2]
