"""A program in a jail: what it can reach, its limits, and that nothing of it is left running."""

import json
import os
import socket
import threading
import time
import uuid
import venv
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import fake_agent
import psutil
import pytest

from ninefold.core.errors import InputError
from ninefold.envs.catalog import FAMILIES
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.rl.algorithms.rewards import reward
from ninefold.rl.rollout.gateway import program
from ninefold.rl.rollout.gateway.episode import GatewayEpisode
from ninefold.rl.rollout.gateway.trial import first_prompt
from ninefold.rl.rollout.types import Rollout, Stop
from ninefold.rl.rollout.worker import run_episodes
from support.agents import TurnEngine, play_program, program_harness, program_rollout, repair_command, run, say
from support.tasks import make_task, require

TASK = make_task("repository")


@pytest.fixture(autouse=True)
def jails():
    require("repository")


@pytest.fixture(scope="module")
def repair():
    require("repository")
    return run(repair_command(TASK))


def text_of(rollout):
    return byte_renderer().text(rollout.segments[0].tokens)


def processes_named(name):
    return [process for process in psutil.process_iter(["cmdline"]) if name in (process.info["cmdline"] or ())]


def assert_gone(name):
    """The kernel ends a jail's processes soon after its first, and not at once."""
    assert not psutil.wait_procs(processes_named(name), timeout=30)[1]


def background(name):
    return run(f"setsid bash -c 'exec -a {name} sleep 600' >/dev/null 2>&1 &")


def test_its_workspace_goes_to_the_usual_verifier(repair):
    fixed = play_program(program_harness(), [repair, say()], TASK)
    idle = play_program(program_harness(), [say()], TASK)
    assert [(each.stop, each.score) for each in (fixed, idle)] == [(Stop.FINISHED, 1), (Stop.FINISHED, 0)]
    assert Rollout.from_dict(json.loads(json.dumps(fixed.to_dict()))) == fixed


def test_past_its_budget_it_is_stopped_and_its_work_so_far_is_scored(repair):
    rollout = play_program(program_harness(), [repair, say()], TASK, budget=len(repair) + 1)
    assert (rollout.stop, rollout.score, reward(rollout)) == (Stop.BUDGET, 1, -1)


def test_it_reaches_no_listener_file_or_variable_of_this_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    (tmp_path / "notes").write_text("hunter2")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connect = f"echo hi > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}"
        command = f"{connect}; cat {tmp_path}/notes; env; echo interfaces $(grep -o '^ *[a-z0-9]*:' /proc/net/dev)."
        text = text_of(play_program(program_harness(), [run(command), say()]))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert "Connection refused" in text
    assert "interfaces lo:." in text
    assert "HOME=/home/agent" in text
    assert "hunter2" not in text


def test_a_task_stays_text():
    prompt = '--help \'; $(touch x) {base_url} "é"\n'
    harness = program_harness(env={"TASK": "{task}", "FILE": "{task_file}"}, files={"a/b.json": '{"m": "{model}"}'})
    script = [run('printenv TASK; cat "$FILE" ~/a/b.json; ls'), say()]
    text = text_of(play_program(harness, script, replace(TASK, prompt=prompt)))
    assert text.count(prompt) == 3
    assert '{"m": "policy"}series\ntests\n' in text


@pytest.mark.parametrize(
    ("command", "settings", "stop", "expected", "reason"),
    [
        ("kill -9 $PPID", {}, Stop.CRASHED, 0, "exited with status 137"),
        ("head -c 40M /dev/zero > big", {}, Stop.CAP, -1, "disk limit"),
        ("yes > /proc/$PPID/fd/1", {}, Stop.CAP, -1, "output limit"),
        (
            "for i in 1 2 3; do python -c 'import time; a = b\"x\" * 10**8; time.sleep(600)' & done; wait",
            {"megabytes": 200},
            Stop.CAP,
            -1,
            "memory limit",
        ),
    ],
)
def test_a_policy_that_breaks_its_agent_is_not_excused(monkeypatch, repair, command, settings, stop, expected, reason):
    monkeypatch.setattr(program, "_OUTPUT_BYTES", 1 << 20)
    rollout = play_program(program_harness(**settings), [repair, run(command), say()], TASK)
    assert (rollout.stop, reward(rollout), rollout.score) == (stop, expected, 0)
    assert reason in rollout.crash


def test_its_time_limit_counts_its_commands_and_not_the_wait_for_the_model(monkeypatch):
    name = uuid.uuid4().hex
    skipped = [0]

    def skip_during_the_command():
        while not processes_named(name) and rollout.stop is None:
            time.sleep(0.01)
        skipped[0] += 1000

    class Slow(TurnEngine):
        def step(self):
            skipped[0] += 1000
            time.sleep(0.2)
            return super().step()

    # Only the gateway's clock skips. An event loop that saw the skip would sleep for as long once it was undone.
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + skipped[0])
    monkeypatch.setattr("ninefold.rl.rollout.gateway.server.time", clock)
    rollout = program_rollout(program_harness(seconds=100.0))
    threading.Thread(target=skip_during_the_command, daemon=True).start()
    run_episodes([rollout], Slow([run("true"), run(f"exec -a {name} sleep 600")]), FAMILIES, byte_renderer())
    assert (rollout.state.turns, rollout.stop, reward(rollout)) == (2, Stop.CAP, -1)
    assert "time limit" in rollout.crash
    assert_gone(name)


def test_only_so_many_run_at_once(monkeypatch):
    started = []
    running = []

    def start(episode, real=GatewayEpisode.start):
        real(episode)
        started.append(episode)
        running.append(sum(each.running for each in started))

    monkeypatch.setattr(GatewayEpisode, "start", start)
    rollouts = [program_rollout(program_harness()) for _ in range(3)]
    run_episodes(rollouts, TurnEngine(*[[say()]] * 3), FAMILIES, byte_renderer(), programs=2)
    assert max(running) == 2
    assert [rollout.stop for rollout in rollouts] == [Stop.FINISHED] * 3


@pytest.mark.parametrize("interrupted", [False, True])
def test_nothing_is_left_running(interrupted):
    name = uuid.uuid4().hex

    class Watching(TurnEngine):
        def step(self):
            if len(self.requests[0]) == 2:
                while not processes_named(name):
                    time.sleep(0.01)
                if interrupted:
                    raise KeyboardInterrupt
            return super().step()

    rollout = program_rollout(program_harness())
    try:
        run_episodes([rollout], Watching([background(name), say()]), FAMILIES, byte_renderer())
    except KeyboardInterrupt:
        assert rollout.stop is None
    assert_gone(name)


def try_out(harness):
    return byte_renderer().text(first_prompt(FAMILIES["repository"], TASK, harness, byte_renderer(), "Go.", 4096))


ASK_ONCE = "import fake_agent as a, sys; a.Client(sys.argv[1]).ask(a.opening(sys.argv[2]))"
WITH_AGENT = {"env": {"PYTHONPATH": str(Path(fake_agent.__file__).parent)}}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["no-such-agent"], "the program no-such-agent was not found"),
        (["python", "-c", "print('no key'); exit(3)"], "python exited with status 3: no key"),
        (["python", "-c", "print('usage')"], "no request that could be answered: usage"),
        (["python", "-c", f"{ASK_ONCE}; exit('no price')"], "status 1: no price"),
    ],
)
def test_a_misconfigured_program_is_refused_with_its_output(command, message):
    with pytest.raises(InputError, match=f"harness fake: .*{message}"):
        try_out(program_harness([*command, "{base_url}", "{task}"], **WITH_AGENT))


def test_a_program_that_stops_working_in_a_run_gets_no_score():
    rollout = play_program(program_harness(["python", "-c", "exit('no key')", "{task}"]), [])
    assert (rollout.lost, rollout.crash) == (True, "python exited with status 1: no key")


def test_a_script_runs_in_its_own_python_environment_and_sees_no_more_of_that_folder(monkeypatch, tmp_path):
    folder = tmp_path / "env"
    venv.create(folder, symlinks=True)
    (folder / ".env").write_text("a secret")
    (packages,) = folder.glob("lib/python3*/site-packages")
    # Ninefold's own environment has a module of this name too.
    (packages / "yaml.py").write_text(Path(fake_agent.__file__).read_text())
    script = folder / "bin" / "agent"
    script.write_text(
        f"#!{folder}/bin/python\nimport os, sys, yaml\nyaml.main(sys.argv[1], str(os.path.exists('{folder}/.env')))"
    )
    script.chmod(0o755)
    # As pipx and uv install one.
    (tmp_path / "agent").symlink_to(script)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert "<|user|>False" in try_out(program_harness(["agent", "{base_url}", "{task}"], mounts=()))
