"""Runs that are killed, interrupted or robbed of their actors end with the weights of one that was left alone."""

import contextlib
import os
import random
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import pytest
import torch

import ninefold
from ninefold.core import interrupts
from support.actors import run_actors_here
from support.files import ROOT, read_jsonl
from support.runs import ONE_CELL, as_a_user, command

# Every stage, briefly. Distillation has steps enough to be stopped in the middle.
SHORT = [*ONE_CELL, "sft.steps=8", "rl.prompts=2", "mopd.steps=6", "mopd.prompts=2", "probe.times=0"]
SHORT += ["eval.greedy=false", "rollout.cpus_per_actor=1", "placement.lag=1", "wandb.mode=disabled"]


class Run:
    def __init__(self, home, *words, **variables):
        self.folder, self._log, self._seen = home / "run", home / "log", set()
        arguments = [sys.executable, "-m", "ninefold", "run", "experiment=smoke", "run_dir=run", *words]
        with self._log.open("w") as log:
            self.process = psutil.Popen(arguments, stdout=log, stderr=log, **as_a_user(home, **variables))

    @property
    def log(self):
        return self._log.read_text()

    def until(self, condition, seconds_between=0.02):
        while not (found := condition()):
            assert self.process.poll() is None, self.log
            time.sleep(seconds_between)
        return found

    def reach(self, ticks):
        self.until(lambda: progress(self.folder) >= ticks)

    def family(self):
        self._seen |= set(found := self.process.children(recursive=True))
        return found

    def end(self, number=None):
        """Its exit status, once none of its processes is left."""
        self.family()
        if number:
            self.process.send_signal(number)
        status, deadline = self.process.wait(), time.monotonic() + 90
        while left := [process for process in self._seen if is_alive(process)]:
            assert time.monotonic() < deadline, left
            time.sleep(0.1)
        return status


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def megabytes(process):
    """PSS without mapped files, since a process's share of a library grows when a stranger that had it open ends."""
    lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon:", "Pss_Shmem:"))) * 1024 / 1e6


def progress(folder):
    """Steps taken and stages finished."""
    steps = sum(path.read_bytes().count(b"\n") for path in folder.glob("stages/*/metrics.jsonl"))
    return steps + len(list(folder.glob("stages/*/stage.json")))


def writing(folder):
    return any(os.path.exists(stage / "checkpoints/partial") for stage in (folder / "stages").iterdir())


def kill_actors(run):
    for actor in run.until(lambda: [p for p in run.family() if is_alive(p) and p.name().startswith("ray::Rollout")]):
        actor.kill()


def assert_same_weights(folder, unbroken):
    for name in ("export/model.safetensors", "stages/mopd-*/model/model.safetensors"):
        (own,) = folder.glob(name)
        (other,) = unbroken.glob(name)
        assert own.read_bytes() == other.read_bytes()
    assert progress(folder) == progress(unbroken)


def assert_ends_as(run, unbroken):
    assert run.end() == 0, run.log
    assert_same_weights(run.folder, unbroken)


@contextlib.contextmanager
def in_this_process():
    """Actors run here, and on one thread, so that sums round as they do in a process with OMP_NUM_THREADS=1."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with pytest.MonkeyPatch.context() as monkeypatch:
            run_actors_here(monkeypatch)
            yield
    finally:
        torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def unbroken_run(tmp_path_factory):
    """The folder of a `SHORT` run that nothing befell."""
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    with in_this_process():
        ninefold.run("experiment=smoke", f"run_dir={folder}", *SHORT)
    return folder


def test_a_run_loses_its_actor_is_killed_and_resumes(unbroken_run, command_line, progress_log, tmp_path):
    run = Run(tmp_path, *SHORT, OMP_NUM_THREADS="1")
    run.until(lambda: "expert-general-max" in run.log, 0.002)
    kill_actors(run)
    run.until(lambda: "] mopd" in run.log)
    run.until(lambda: list(run.folder.glob("stages/mopd-*/checkpoints/step-*")), 0.002)
    # The long trials wait for Ray's helpers to follow, which takes a minute.
    run.process.kill()
    run.process.wait()
    assert "A rollout actor is replaced" in run.log
    with in_this_process():
        assert command_line("run", "experiment=smoke", "run_dir=run", *SHORT)[0] == 0
    assert "Going on from step" in progress_log.text
    assert_same_weights(run.folder, unbroken_run)


def test_sigterm_saves_and_a_damaged_checkpoint_gives_way_to_the_one_before(
    unbroken_run, command_line, progress_log, monkeypatch, tmp_path
):
    folder = tmp_path / "run"
    words = ["run", "experiment=smoke", "run_dir=run", *SHORT]

    def signal_after_five_steps(check=interrupts.check):
        if progress(folder) >= 5:
            monkeypatch.setattr(interrupts, "check", check)
            signal.raise_signal(signal.SIGTERM)
        check()

    monkeypatch.setattr(interrupts, "check", signal_after_five_steps)
    with in_this_process():
        assert command_line(*words, "checkpoint.steps=3")[0] == 143
        *_, before, newest = sorted(folder.glob("stages/sft-*/checkpoints/step-*"))
        assert int(newest.name.removeprefix("step-")) == 5
        os.truncate(newest / "learner-00000.safetensors", 1000)
        assert command_line(*words, "checkpoint.steps=1")[0] == 0
    assert f"{newest.name} is damaged" in progress_log.text
    assert f"Going on from step {int(before.name.removeprefix('step-'))}." in progress_log.text
    assert "checkpoint.steps: 3 -> 1" in progress_log.text
    assert_same_weights(folder, unbroken_run)


def test_smoke_starts_with_expert_parallelism_and_ends_on_one_rank(tmp_path, long_trial):
    run = Run(tmp_path, "learner.ranks=2", "learner.expert_parallel=2", "checkpoint.steps=1", "mopd.steps=8")
    run.until(lambda: list(run.folder.glob("stages/mopd-*/checkpoints/step-*/learner-00001.safetensors")))
    assert run.end(signal.SIGTERM) == 143
    resumed = command("run", "experiment=smoke", "run_dir=run", "mopd.steps=8", cwd=tmp_path)
    assert resumed.returncode == 0, resumed.stderr
    assert "Going on from step" in resumed.stderr
    steps = [each for each in read_jsonl(run.folder / "metrics.jsonl") if each["stage"] == "mopd" and "loss" in each]
    assert len(steps) == 8
    assert steps[0]["busiest_rank"] < steps[0]["busiest_rank_unbalanced"]
    assert "busiest_rank" not in steps[-1]


def test_a_signal_a_damaged_checkpoint_a_lost_actor_and_a_kill(smoke, tmp_path, long_trial):
    run = Run(tmp_path, "checkpoint.steps=10")
    run.reach(22)
    assert run.end(signal.SIGTERM) == 143, run.log
    *_, before, newest = sorted(run.folder.glob("stages/sft-*/checkpoints/step-*"))
    assert int(newest.name.removeprefix("step-")) >= 22
    os.truncate(newest / "learner-00000.safetensors", 1000)
    # Nothing befalls these stages, and their copies are used only if what comes before them is the same.
    for stage in (smoke[0] / "stages").iterdir():
        if stage.name.startswith("eval-") or "-agents-" in stage.name or "-coding-" in stage.name:
            shutil.copytree(stage, run.folder / "stages" / stage.name, symlinks=True)

    run = Run(tmp_path, "checkpoint.steps=1")
    run.until(lambda: "expert-general-max" in run.log)
    assert f"{newest.name} is damaged" in run.log
    assert f"Going on from step {int(before.name.removeprefix('step-'))}." in run.log
    assert "checkpoint.steps: 10 -> 1" in run.log
    kill_actors(run)
    run.until(lambda: "] mopd" in run.log)
    run.until(lambda: list(run.folder.glob("stages/mopd-*/checkpoints/step-*")), 0.002)
    # The long trials wait for Ray's helpers to follow, which takes a minute.
    run.process.kill()
    run.process.wait()
    assert "A rollout actor is replaced" in run.log
    assert_ends_as(Run(tmp_path), smoke[0])


@pytest.mark.parametrize("lag", ["placement.lag=0", "placement.lag=1"])
def test_twenty_kills(tmp_path_factory, tmp_path, long_trial, lag):
    unbroken = Run(tmp_path_factory.mktemp("unbroken"), lag)
    assert unbroken.end() == 0, unbroken.log
    rng, mid_write, total = random.Random(0), 0, progress(unbroken.folder)
    for ticks in sorted(rng.sample(range(1, total - 1), 20)):
        run = Run(tmp_path, lag)
        run.until(lambda: "[1/42]" in run.log)  # noqa: B023
        run.reach(ticks)
        run.family()
        if rng.random() < 0.5 and not list(run.folder.glob("stages/mopd-*")):
            run.until(lambda: writing(run.folder), 0)  # noqa: B023
        else:
            time.sleep(rng.uniform(0, 0.05))
        run.process.suspend()
        mid_write += writing(run.folder)
        assert run.end(signal.SIGKILL) == -signal.SIGKILL
    print(f"{mid_write} of the kills came while a checkpoint was being written")
    assert mid_write >= 3
    assert_ends_as(Run(tmp_path, lag), unbroken.folder)


def test_actors_killed_in_each_stage_and_ctrl_c(smoke, tmp_path, long_trial):
    run = Run(tmp_path)
    for stage in (
        "sft",
        "budgets-agents",
        "expert-coding-max",
        "trajectories-general",
        "warmup",
        "mopd",
        "eval-student",
    ):
        run.until(lambda: f"] {stage}" in run.log, 0.002)  # noqa: B023
        replaced = run.log.count("is replaced")
        kill_actors(run)
        run.until(lambda: run.log.count("is replaced") > replaced)  # noqa: B023
    run.process.suspend()
    second = command("run", "experiment=smoke", "run_dir=run", cwd=tmp_path)
    assert (second.returncode, "another process is running" in second.stderr) == (2, True)
    run.process.resume()
    assert run.end(signal.SIGINT) == 130, run.log
    assert_ends_as(Run(tmp_path), smoke[0])


def test_a_two_node_cluster_loses_its_worker_node(smoke, tmp_path, long_trial):
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        Path(home, "ray").mkdir()
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        private = as_a_user(home, **token, **quiet, RAY_TMPDIR=home)
        options = private | {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 1}
        with subprocess.Popen([sys.executable, ROOT / "tests/two_nodes.py", home], **options) as cluster:
            run = Run(tmp_path, f"ray.address={cluster.stdout.readline().strip()}", **token)
            run.until(lambda: "expert-agents-max" in run.log)
            print("lose", file=cluster.stdin)
            assert cluster.stdout.readline().split() == ["1", "1"]
            assert_ends_as(run, smoke[0])
            assert "A rollout actor is replaced" in run.log


def test_memory_is_flat_over_500_steps(tmp_path, long_trial):
    words = ["sft.steps=60", "domains.general.experts.max.steps=500", "checkpoint.steps=20"]
    # PyTorch keeps a compiled kernel for each shape of bf16 product. A cache of the usual size fills slowly.
    run = Run(tmp_path, *ONE_CELL, *words, ONEDNN_PRIMITIVE_CACHE_CAPACITY="128", LRU_CACHE_CAPACITY="128")
    run.until(lambda: list(run.folder.glob("stages/expert-*/metrics.jsonl")))
    start, sizes = progress(run.folder), []
    for step in range(50, 500, 10):
        run.reach(start + step)
        sizes.append(sum(map(megabytes, (run.process, *filter(is_alive, run.family())))))
    early, late = median(sizes[:10]), median(sizes[-10:])
    print(f"{early:.0f} MB near step 100, and {late:.0f} MB near step 450")
    assert late < 1.02 * early
    assert run.end() == 0, run.log
