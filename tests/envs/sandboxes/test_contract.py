"""What every back end promises."""

import contextlib
import json

import pytest

from ninefold.envs.sandboxes.base import SandboxError, SandboxLimits
from ninefold.envs.sandboxes.embedded import EmbeddedSandbox
from ninefold.envs.sandboxes.shells import LOCAL_SHELLS
from support.tasks import require

LIMITS = SandboxLimits(memory_bytes=256 << 20, disk_bytes=4 << 20, output_bytes=10_000)
APPEND = "from pathlib import Path\nlog = Path('log')\nlog.write_text(log.read_text() + '+')\nprint(log.read_text())\n"


@pytest.fixture(params=["embedded", "bubblewrap", "agentenv"])
def sandbox(request):
    if request.param == "embedded":
        opened = EmbeddedSandbox(LIMITS)
    else:
        require("repository")
        shells = LOCAL_SHELLS if request.param == "bubblewrap" else request.getfixturevalue("agentenv").shells
        opened = shells.open(LIMITS, {})
    opened.write({"append.py": APPEND, "log": "x"})
    with contextlib.closing(opened):
        yield opened


def run(sandbox, source, seconds=None):
    sandbox.write({"main.py": source})
    return sandbox.exec("python main.py", seconds)


def test_output_and_status(sandbox):
    result = run(sandbox, "print('h\u00e9 $HOME')")
    assert (result.output, result.status, result.limit) == ("h\u00e9 $HOME\n", 0, None)
    result = run(sandbox, "print('a')\nraise ValueError('b')")
    assert (result.status, result.limit) == (1, None)
    assert {"a", "ValueError: b"} <= set(result.output.splitlines())


def test_files_go_in_and_come_out(sandbox):
    odd = {"deep/it's a \u00fc.bin": bytes(range(256)) + b"\r\n", "empty": b""}
    sandbox.write(odd | {"append.py": None})
    run(sandbox, "from pathlib import Path\nPath('new').write_text('n')\nPath('log').unlink()")
    assert sandbox.files() == odd | {"new": b"n", "main.py": sandbox.files()["main.py"]}


@pytest.mark.parametrize("path", ["../out", "/etc/out", "", "log/inside"])
def test_a_bad_path_changes_nothing(sandbox, path):
    with pytest.raises(ValueError, match=r"outside the workspace|not a folder"):
        sandbox.write({"log": "changed", path: "text"})
    assert sandbox.files()["log"] == b"x"


def test_a_paused_sandbox_runs_nothing_and_forgets_nothing(sandbox):
    sandbox.exec("python append.py")
    sandbox.pause()
    with pytest.raises(SandboxError, match="paused"):
        sandbox.exec("python append.py")
    sandbox.resume()
    assert sandbox.exec("python append.py").output == "x++\n"


@pytest.mark.parametrize("paused", [False, True])
def test_a_fork_is_independent(sandbox, paused):
    sandbox.exec("python append.py")
    if paused:
        sandbox.pause()
    with contextlib.closing(sandbox.fork()) as child:
        assert [child.exec("python append.py").output for _ in range(2)] == ["x++\n", "x+++\n"]
    assert sandbox.paused == paused
    sandbox.resume()
    assert sandbox.exec("python append.py").output == "x++\n"


def test_a_snapshot_is_data_that_can_be_restored_again_and_again(sandbox):
    saved = json.dumps(sandbox.snapshot())
    for _ in range(2):
        assert sandbox.exec("python append.py").output == "x+\n"
        sandbox.write({"later": "text"})
        sandbox.snapshot()
        sandbox.restore(json.loads(saved))
        assert set(sandbox.files()) == {"append.py", "log"}


@pytest.mark.parametrize(
    ("source", "seconds", "limit"), [("while True: pass", 0.5, "time"), ("while True: print('y' * 99)", 2, "output")]
)
def test_a_command_that_breaks_a_limit_changes_nothing(sandbox, source, seconds, limit):
    result = run(sandbox, f"{APPEND}{source}", seconds)
    assert result.limit == limit
    assert len(result.output) <= LIMITS.output_bytes + 200
    assert sandbox.exec("python append.py").output == "x+\n"


@pytest.mark.parametrize(
    "source", ["print(len('a' * 2**29))", "from pathlib import Path\nPath('big').write_text('a' * 2**23)"]
)
def test_memory_and_disk_are_bounded(sandbox, source):
    assert run(sandbox, source).status
    assert sum(map(len, sandbox.files().values())) <= LIMITS.disk_bytes
