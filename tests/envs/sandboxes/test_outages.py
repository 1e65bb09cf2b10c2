"""SandboxError leaves an episode out. So a sandbox that is down must raise it, and a policy must not be able to."""

import contextlib
import pickle

import pytest
from fake_agentenv import FATAL
from pydantic_monty import Monty

from ninefold.core.errors import InputError
from ninefold.data.reading.reader import ReadConfig, RowReader
from ninefold.envs.catalog import FAMILIES, build_families
from ninefold.envs.coding.harbor.folders import read_folder
from ninefold.envs.coding.kernels import building
from ninefold.envs.coding.terminal import TerminalEnv
from ninefold.envs.coding.web import family as web
from ninefold.envs.sandboxes import bubblewrap, embedded
from ninefold.envs.sandboxes.base import ExecResult, SandboxError, SandboxLimits
from ninefold.envs.sandboxes.shells import LOCAL_SHELLS, SandboxConfig, Shells
from ninefold.envs.task_files import read_tasks, task_from_row
from ninefold.envs.types import Call, ToolError
from support.files import write_harbor_task
from support.tasks import make_task, require

PROGRAM = {"question": "Double it.", "input_output": '{"inputs": ["1", "2"], "outputs": ["2", "4"]}'}
SUBMITTED_FILE = {
    "repository": "series/basics.py",
    "harbor": "greeting.py",
    "blackbox": "solution.py",
    "kernel": "kernel.c",
    "web": "index.html",
}
"""The file that each verifier takes into a sandbox."""


@pytest.fixture(autouse=True)
def shell():
    require("repository")


def task_of(env, folder):
    if env == "harbor":
        return FAMILIES[env].calibrated(read_folder(write_harbor_task(folder)))
    if env == "program":
        return task_from_row(PROGRAM)
    require(env)
    return make_task(env)


def snapshot_with(task, text):
    with contextlib.closing(FAMILIES[task.env].open(task)) as env:
        if task.env in SUBMITTED_FILE:
            env.files.change({SUBMITTED_FILE[task.env]: text})
        env.submit(f"```python\n{text}\n```")
        return env.snapshot()


@pytest.mark.parametrize("env", [*SUBMITTED_FILE, "function", "program"])
def test_files_that_bring_their_sandbox_down_score_nothing(env, tmp_path, monkeypatch, request):
    if env == "web":
        # It starts a real browser. The test of a browser that crashes covers the same path without one.
        request.getfixturevalue("long_trial")
    task = task_of(env, tmp_path)
    state = snapshot_with(task, f"import sqlite3  # {FATAL}")
    run = bubblewrap.BubblewrapSandbox._run
    crashed_commands = []

    def fragile(sandbox, command, seconds):
        if FATAL.encode() in sandbox._archive:
            crashed_commands.append(command)
            raise SandboxError("it is gone")
        return run(sandbox, command, seconds)

    monkeypatch.setattr(bubblewrap.BubblewrapSandbox, "_run", fragile)
    assert FAMILIES[env].verify(task, state).score == 0
    assert crashed_commands


@pytest.mark.parametrize("env", [*SUBMITTED_FILE, "function", "program"])
def test_a_worker_whose_sandbox_is_down_says_so(env, tmp_path, request):
    task = task_of(env, tmp_path)
    state = snapshot_with(task, "import sqlite3")
    worker = pickle.loads(pickle.dumps(FAMILIES[env]))
    request.getfixturevalue("no_bubblewrap")
    building.build.cache_clear()
    with pytest.raises(SandboxError):
        worker.verify(task, state)


def test_a_failure_to_start_is_not_remembered(monkeypatch):
    bubblewrap._problem.cache_clear()
    with monkeypatch.context() as outage:
        outage.setenv("PATH", "/nowhere")
        assert bubblewrap.missing()
    assert not bubblewrap.missing()
    bubblewrap._problem.cache_clear()


def test_an_outage_leaves_no_row_out(tmp_path, no_bubblewrap):
    write_harbor_task(tmp_path / "one")
    with pytest.raises(InputError, match=r"^sandbox: .*apt install bubblewrap"):
        read_tasks(tmp_path, reader=RowReader(ReadConfig(skip_bad_rows=True)))


def test_a_submission_that_meets_an_outage_is_not_counted(monkeypatch):
    env = build_families(SandboxConfig())["blackbox"].open(make_task("blackbox"))
    env.files.change({"solution.py": "import sqlite3"})
    with monkeypatch.context() as outage:
        outage.setenv("PATH", "/nowhere")
        with pytest.raises(SandboxError):
            env.call(Call("submit"))
    assert env.call(Call("submit")).startswith("Submission 1:")


def test_an_embedded_interpreter_that_does_not_start_is_an_outage(monkeypatch):
    monkeypatch.setattr(embedded, "_pool", lambda: Monty(binary_path="/nowhere").__enter__())
    with pytest.raises(SandboxError, match="does not start"):
        embedded.call_on_integers("def f(x): return x  # in an outage", "f", (1,))
    with pytest.raises(SandboxError, match="does not start"):
        FAMILIES["analysis"].open(make_task("analysis")).call(Call("python", {"code": "1"}))


@pytest.mark.parametrize("crashes_on", ["the policy's page", ""])
def test_a_browser_that_crashes_is_down_only_if_it_does_without_the_page(monkeypatch, crashes_on):
    def browse(shells, command, limits, files):
        if crashes_on in files["job.json"]:
            return ExecResult("gone", 1), {}
        return ExecResult('{"wanted": {"errors": []}}', 0), {}

    task = task_of("web", None)
    state = snapshot_with(task, "the policy's page")
    web._browse.cache_clear()
    monkeypatch.setattr(Shells, "run", browse)
    with contextlib.nullcontext() if crashes_on else pytest.raises(SandboxError, match="reference page"):
        assert FAMILIES["web"].verify(task, state).reason == "the page hangs or crashes the browser"


def test_a_server_that_is_down_is_an_outage_and_the_call_can_be_made_again(agentenv):
    env = TerminalEnv(agentenv.shells.open(SandboxLimits(), {"log": "a"}))
    call = Call("shell", {"command": "printf b >>log; cat log"})
    agentenv.requests_to_refuse = 1000
    with pytest.raises(SandboxError):
        env.call(call)
    with pytest.raises(SandboxError):
        pickle.loads(pickle.dumps(agentenv.shells)).open(SandboxLimits(), {})
    agentenv.requests_to_refuse = 0
    assert env.call(call) == "ab"


def test_a_machine_that_dies_after_a_command_is_no_outage(agentenv, monkeypatch):
    env = TerminalEnv(agentenv.shells.open(SandboxLimits(), {"log": "a"}))
    control = agentenv.control

    def dying(method, path, body):
        return (500, "it is gone") if path.endswith(("/pause", "/snapshots")) else control(method, path, body)

    monkeypatch.setattr(agentenv, "control", dying)
    assert [env.call(Call("shell", {"command": "printf b >>log; cat log"})) for _ in range(2)] == ["ab", "abb"]


def test_files_that_a_machine_cannot_unpack_are_the_agents_mistake(agentenv):
    env = TerminalEnv(agentenv.shells.open(SandboxLimits(), {".ninefold.tar/inside": "a"}))
    with pytest.raises(ToolError, match="broke the sandbox"):
        env.call(Call("shell", {"command": "true"}))


@pytest.mark.parametrize("timeout", [float("nan"), float("inf"), -1, 10**400])
def test_no_timeout_lifts_the_time_limit(timeout):
    env = TerminalEnv(LOCAL_SHELLS.open(SandboxLimits(seconds=0.2), {}))
    assert "time limit" in env.call(Call("shell", {"command": "sleep 9", "timeout": timeout}))


@pytest.mark.parametrize("env", ["repository", "blackbox", "function", "program", "harbor"])
def test_odd_text_is_wrong_and_raises_nothing(env, tmp_path):
    task = task_of(env, tmp_path)
    for text in ("print('\ud800\0')", "print('[' * 5000 + ']' * 5000)\nraise SystemExit", "x = " + "-" * 9000 + "1"):
        assert FAMILIES[env].verify(task, snapshot_with(task, text)).score == 0
    if env in SUBMITTED_FILE:
        assert FAMILIES[env].open(task).call(Call("shell", {"command": "echo \ud800"})) == "?\n"
