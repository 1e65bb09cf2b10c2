"""The scripts in examples/cluster, on loopback. Slurm's own commands are stand-ins.

`ray start` refuses to be a worker while it is kept on loopback, so the head is given cores, and does the work.
"""

import contextlib
import importlib.util
import os
import random
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from support.files import ROOT
from support.runs import ONE_CELL, as_a_user

EXAMPLES = ROOT / "examples/cluster"
WORDS = ["experiment=smoke", "run_dir=run", *ONE_CELL, "stages=[sft]", "sft.steps=40", "probe.times=0"]
WORDS += ["checkpoint.steps=1000", "eval.greedy=false", "eval.tasks=1", "wandb.mode=disabled"]
STAND_INS = {
    "srun": 'echo "$@" >> srun.log; exec sleep 3600',
    "scontrol": 'echo "$@" >> scontrol.log',
    "node_with_cores": f'exec {EXAMPLES}/ray_node.sh "$@" --num-cpus=2',
}


@pytest.fixture
def start(tmp_path, long_trial):
    """Starts a script as a user would, and afterwards ends whatever is left of it."""
    for name, text in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    started = []

    def start(script, *words, **variables):
        with (tmp_path / "log").open("a") as log:
            options = as_a_user(tmp_path, PATH=path, **variables)
            started.append(psutil.Popen([EXAMPLES / script, *words], stdout=log, stderr=log, **options))
        return started[-1]

    yield start
    for process in reversed(started):
        if process.poll() is None:
            process.terminate()
            process.wait()


def steps(home):
    return sum(path.read_text().count("\n") for path in home.glob("run/stages/sft-*/metrics.jsonl"))


def await_a_step(job, home):
    while not steps(home):
        assert job.poll() is None, (home / "log").read_text()
        time.sleep(0.02)


def assert_is_private(processes):
    """Every listener is on loopback, and the process that would ask for cloud metadata has the file that stops it."""
    listeners = []
    homes = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            listeners += [each.laddr.ip for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
            if any(word.endswith("/dashboard.py") for word in process.cmdline()):
                homes.append(process.environ()["HOME"])
    assert {address.removeprefix("::ffff:") for address in listeners} == {"127.0.0.1"}
    assert {Path(home, "ray_bootstrap_config.yaml").read_text() for home in homes} == {"{}\n"}


def test_a_slurm_job_saves_before_its_time_limit_and_resumes_when_it_is_requeued(start, tmp_path):
    number = str(random.randrange(10**6))
    slurm = {"SLURM_JOB_ID": number, "SLURM_JOB_NUM_NODES_HET_GROUP_1": "0", "RAY_NODE": "node_with_cores"}
    words = [*WORDS, "learner.ranks=2"]
    job = start("slurm.sh", *words, HEAD_ADDRESS="127.0.0.1", **slurm)
    await_a_step(job, tmp_path)
    processes = job.children(recursive=True)
    job.send_signal(signal.SIGUSR1)
    assert_is_private(processes)
    assert job.wait() == 143, (tmp_path / "log").read_text()
    assert (tmp_path / "scontrol.log").read_text() == f"requeue {number}\n"
    assert "node_with_cores worker 127.0.0.1:" in (tmp_path / "srun.log").read_text()
    assert list(tmp_path.glob("run/stages/sft-*/checkpoints/*"))
    _, alive = psutil.wait_procs(processes, 60)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    (metrics,) = tmp_path.glob("run/stages/sft-*/metrics.jsonl")
    before = metrics.read_text()

    assert start("slurm.sh", *words, HEAD_ADDRESS="127.0.0.1", **slurm).wait() == 0, (tmp_path / "log").read_text()
    # The lines have their timings, so steps that were taken again would differ.
    assert (metrics.read_text().startswith(before), steps(tmp_path)) == (True, 40)
    assert (tmp_path / "scontrol.log").read_text() == f"requeue {number}\n"


@pytest.mark.skipif(not importlib.util.find_spec("aiohttp_cors"), reason="it needs ray[default]")
def test_a_submitted_job_saves_when_it_is_stopped_and_resumes(start, tmp_path):
    port = random.randrange(20000, 30000)
    dashboard = f"http://127.0.0.1:{port + 1}"
    variables = {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_DASHBOARD": dashboard}
    options = ["--include-dashboard=true", f"--dashboard-port={port + 1}", "--num-cpus=1"]
    head = start("ray_node.sh", "head", f"127.0.0.1:{port}", *options, READY_FILE="ready", **variables)
    while not (tmp_path / "ready").exists():
        assert head.poll() is None, (tmp_path / "log").read_text()
        time.sleep(0.5)

    job = start("submit_job.sh", *WORDS, "sft.steps=400", **variables)
    await_a_step(job, tmp_path)
    assert_is_private(head.children(recursive=True))
    name = next(word for word in (tmp_path / "log").read_text().split("'") if word.startswith("raysubmit_"))
    stop = [Path(sys.executable).with_name("ray"), "job", "stop", f"--address={dashboard}", name]
    subprocess.run(stop, check=True, **as_a_user(tmp_path, RAY_AUTH_MODE="token", **variables))
    job.wait()
    assert list(tmp_path.glob("run/stages/sft-*/checkpoints/*")), (tmp_path / "log").read_text()

    assert start("submit_job.sh", *WORDS, "sft.steps=400", **variables).wait() == 0
    assert (tmp_path / "run/results.json").exists(), (tmp_path / "log").read_text()
