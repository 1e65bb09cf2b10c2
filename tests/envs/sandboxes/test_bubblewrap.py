"""Confinement, tried on files, servers and variables that each test sets up."""

import socket
import subprocess
import sys
import time
import uuid

import psutil
import pytest

from ninefold.envs.sandboxes.base import SandboxLimits
from ninefold.envs.sandboxes.shells import LOCAL_SHELLS
from support.tasks import require

LIMITS = SandboxLimits(memory_bytes=200 << 20, processes=16, disk_bytes=4 << 20)


@pytest.fixture
def sandbox():
    require("repository")
    return LOCAL_SHELLS.open(LIMITS, {"kept": "text"})


def test_host_files_cannot_be_read_or_written(sandbox, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("hidden")
    sandbox.exec(f"ln -s {secret} link; ln -s {tmp_path} folder; mkdir -p {tmp_path}; echo x >{tmp_path}/new")
    assert "hidden" not in sandbox.exec(f"cat {secret} link /proc/1/root{secret}").output
    sandbox.write({"link": "over"})
    assert sandbox.files() == {"kept": b"text", "link": b"over"}
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("secret", "hidden")]


def test_our_own_solvers_cannot_be_imported(sandbox):
    assert "ModuleNotFoundError" in sandbox.exec("python -c 'import pytest, ninefold.envs'").output


def test_a_server_on_the_hosts_loopback_cannot_be_reached(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname()).close()
        assert "refused" in sandbox.exec(f"echo >/dev/tcp/127.0.0.1/{server.getsockname()[1]}").output


def test_the_parents_variables_cannot_be_seen(sandbox, monkeypatch):
    monkeypatch.setenv("NINEFOLD_TEST_SECRET", "hidden")
    seen = sandbox.exec("env; cat /proc/*/environ").output
    assert "LANG=" in seen
    assert "hidden" not in seen


HOG = "python -c 'import time; x = b\"a\" * 90_000_000; time.sleep(60)'"
SPAWN = """python -c '
import os, time
for count in range(200):
    try:
        os.fork() or time.sleep(60)
    except OSError:
        break
print(count)' """


@pytest.mark.parametrize(
    ("command", "seconds", "limit"),
    [
        ("setsid sleep 60 & while :; do :; done", 0.5, "time"),
        (f"{HOG} MARK & {HOG} MARK & {HOG} MARK & wait", None, "memory"),
        ("yes MARK", None, "output"),
        ("for n in 1 2 3; do truncate -s 3M $n; done", None, "disk"),
        ("nohup setsid sleep 60 >/dev/null 2>&1 & rm -rf /app", None, "disk"),
    ],
    ids=["loop", "memory", "flood", "sparse files", "no workspace"],
)
def test_a_runaway_ends_at_its_limit_and_leaves_nothing(sandbox, command, seconds, limit):
    mark = str(uuid.uuid4().int)
    assert sandbox.exec(command.replace("MARK", mark).replace("sleep 60", f"sleep 60.{mark}"), seconds).limit == limit
    assert sandbox.files() == {"kept": b"text"}
    assert not survivors(mark)


def test_runaway_processes_stop_at_the_limit_and_end_with_the_command(sandbox):
    mark = uuid.uuid4().hex
    result = sandbox.exec(SPAWN + mark)
    assert result.limit is None
    assert 8 < int(result.output) < LIMITS.processes
    assert not survivors(mark)


def test_a_jail_dies_with_a_process_that_is_killed(sandbox):
    mark = str(uuid.uuid4().int)
    code = (
        "from ninefold.envs.sandboxes import base, bubblewrap\n"
        "bubblewrap.BubblewrapSandbox(base.SandboxLimits(seconds=600)).exec(input())"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, text=True) as owner:
        print(f"sleep 600.{mark}", file=owner.stdin, flush=True)
        while "sleep" not in [process.info["cmdline"][0] for process in survivors(mark)]:
            assert owner.poll() is None
            time.sleep(0.02)
        owner.kill()
    deadline = time.monotonic() + 30
    while survivors(mark):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_disk_fills_up_wherever_it_is_written(sandbox):
    for folder in ("/tmp", "/dev/shm"):
        assert "No space" in sandbox.exec(f"for n in 1 2 3; do head -c 2M /dev/zero >{folder}/$n; done").output


def test_folders_links_and_modes_outlast_a_command(sandbox):
    sandbox.exec("mkdir empty; echo 'echo ran' >run; chmod +x run; ln -s run link; echo lost >/tmp/file")
    sandbox.write({"other": "text"})
    result = sandbox.exec("./link; ls -d empty; find /tmp -maxdepth 1 -type f; echo error >/dev/stderr")
    assert result.output == "ran\nempty\nerror\n"


def survivors(mark):
    return [process for process in psutil.process_iter(["cmdline"]) if mark in " ".join(process.info["cmdline"] or ())]
