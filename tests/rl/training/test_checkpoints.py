import os
import shutil
from pathlib import Path

import pytest

from ninefold.core.errors import InputError, RunError
from ninefold.core.formats import StoredFormat
from ninefold.pipeline.run_folder import safeguards
from ninefold.rl.training import tracking
from ninefold.rl.training.checkpoints import CheckpointConfig, Checkpoints, clear
from ninefold.rl.training.rollout_cache import RolloutCache
from ninefold.rl.training.tracking import Tracker, WandbConfig
from support.episodes import finished_rollout, make_rollout
from support.files import read_jsonl

WEIGHTS = "learner-00000.safetensors"


def saved(stage, *steps, keep=2):
    checkpoints = Checkpoints(CheckpointConfig(keep=keep), stage)
    for step in steps:
        checkpoints.save(step, {"step": step}, lambda folder: (folder / WEIGHTS).write_bytes(bytes(100)))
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


def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_whole(tmp_path):
    checkpoints = saved(tmp_path / "stages/sft", 1, keep=1)
    with pytest.raises(RunError, match="is full"), safeguards.locked(tmp_path):
        checkpoints.save(2, {}, lambda _: Path("/dev/full").write_bytes(b"weights"))
    assert checkpoints.latest()[1]["step"] == 1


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
