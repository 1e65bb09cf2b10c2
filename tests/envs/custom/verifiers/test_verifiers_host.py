"""The host's process, under a stand-in for the library. `test_verifiers_library.py` has the real one."""

import asyncio
import contextlib
import json
import pickle
import shutil
import socket
import sys
from pathlib import Path

import psutil
import pytest

from ninefold import InputError, ServiceLost
from ninefold.envs.custom.verifiers import process
from ninefold.envs.custom.verifiers.ninefold_host import serving
from ninefold.pipeline.checks.preflight import prepare
from support.agents import say, trained
from support.pretrained import pretrained
from support.runs import ONE_CELL, compose
from support.verifiers_envs import FOLDER, opened, play

OWN = [*ONE_CELL, "+envs.own.verifiers=obedient", "domains.general.env=own", "stages=[experts]"]


@pytest.fixture(autouse=True)
def stand_in(tmp_path, monkeypatch):
    """An interpreter whose `verifiers` is the stand-in. Its environment is in the current folder."""
    library = shutil.copytree(FOLDER / "stand_in", tmp_path / "library")
    shutil.move(library / "obedient.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(process, "_QUIET", process._QUIET | {"PYTHONPATH": str(library)})


def replies(family, *texts):
    return play(family, *([say(text)] for text in texts))


def test_each_episode_gets_its_own_reward_and_keeps_its_sampled_tokens():
    with opened("obedient") as family:
        rollouts = replies(family, "0.25", "1", "-2")
    assert [rollout.score for rollout in rollouts] == [0.25, 1, -2]
    assert [trained(rollout) for rollout in rollouts] == [say("0.25"), say("1"), say("-2")]


def test_an_episode_that_fails_scores_0_and_harms_no_other(call_rules):
    call_rules.seconds = 1
    complaints = {
        "raise": "KeyError: 'gone' (obedient.py, line 15)",
        "exit": "SystemExit: 3 (obedient.py, line 17)",
        "nan": "a score must be a finite number, not nan",
        "block": "it took more than rollout.call_timeout=1 seconds",
        "wait": "it took more than rollout.call_timeout=1 seconds",
    }
    with opened("obedient") as family:
        *failed, sound = replies(family, *complaints, "1")
    assert [(rollout.score, rollout.crash) for rollout in failed] == [(0, text) for text in complaints.values()]
    assert sound.score == 1


def test_a_poke_during_the_answer_to_another_closes_no_connection(monkeypatch):
    monkeypatch.setattr(serving, "load", lambda _: (None, {}))
    host = serving._Host({"seconds": -1})

    class PokedSocket(socket.socket):
        def send(self, data):
            host._writers.clear()
            host._interrupt_if_stuck(serving.POKE, None)
            return super().send(data)

    async def blocking_episode(ours):
        _, writer = await asyncio.open_connection(sock=PokedSocket(fileno=ours.detach()))
        with contextlib.closing(writer):
            host._interrupt_if_stuck(serving.POKE, None)
            host._writers.add(writer)
            with pytest.raises(serving.Reported):
                host._interrupt_if_stuck(serving.POKE, None)

    ours, theirs = socket.socketpair()
    with theirs:
        asyncio.run(blocking_episode(ours))
        assert theirs.recv(100) == serving.BLOCKED


@pytest.mark.parametrize(("reply", "fate"), [("die", "exited with status 7"), ("block for good", "hung")])
def test_a_host_that_dies_or_hangs_is_replaced(reply, fate, call_rules, monkeypatch):
    call_rules.seconds = 1
    monkeypatch.setattr(process, "GRACE_SECONDS", 0.5)
    with opened("obedient") as family:
        (before,) = replies(family, "pid")
        (failed,) = replies(family, reply)
        (after,) = replies(family, "pid")
    assert (failed.score, failed.crash) == (0, f"its process {fate}")
    assert before.score != after.score
    assert not psutil.pid_exists(int(before.score)) and not psutil.pid_exists(int(after.score))


def test_a_host_whose_parent_is_gone_exits_and_leaves_nothing():
    with opened("obedient") as family:
        host = family.host()
        host._process.stdin.close()
        assert host._process.wait(60) == 0
        assert not Path(host._address).parent.exists()


def test_a_program_that_it_started_ends_with_it():
    with opened("obedient") as family:
        (started,) = replies(family, "start")
        child = psutil.Process(int(started.score))
    # Nothing may be there to reap an orphan.
    _, alive = psutil.wait_procs([child], timeout=1)
    assert [process.status() for process in alive] in ([], [psutil.STATUS_ZOMBIE])


def test_a_refused_connection_excuses_no_other_episode(call_rules):
    call_rules.seconds = 1
    with opened("obedient") as family:
        waited, refused = replies(family, "wait", "look up")
    assert refused.lost and waited.crashed


def test_episodes_that_die_together_are_left_out_since_any_may_be_innocent():
    with opened("obedient") as family:
        assert all(rollout.lost for rollout in replies(family, "wait", "die soon"))


def test_only_this_machine_and_the_hub_are_reached_unless_the_config_says_so():
    with opened("obedient") as family:
        (looked_up,) = replies(family, "look up")
        (connected,) = replies(family, "connect")
        hub, outage = replies(family, "hub", "outage")
    assert looked_up.lost and connected.lost and outage.lost
    assert looked_up.crash == "it tried to reach judge.invalid; to allow that, set envs.own.network=true"
    assert hub.score == 1
    with opened("obedient", network=True) as family:
        assert [rollout.score for rollout in replies(family, "look up", "connect")] == [1, 1]


def test_the_fingerprint_follows_the_code_and_the_arguments(tmp_path):
    def fingerprint(**entry):
        with opened("obedient", **entry) as family:
            family.listed_tasks()
            return family.fingerprint

    source = tmp_path / "obedient.py"
    first = fingerprint()
    source.write_text(source.read_text() + "# A comment.\n")
    assert fingerprint(most_open=3) == first
    assert fingerprint(args={"train": [0, 9]}) != first
    source.write_text(source.read_text() + "LIMIT = 2\n")
    assert fingerprint() != first


def test_an_actor_refuses_code_that_was_edited_after_the_run_began(tmp_path):
    with opened("obedient") as family:
        family.listed_tasks()
        in_actor = pickle.loads(pickle.dumps(family))
    source = tmp_path / "obedient.py"
    source.write_text(source.read_text() + "LIMIT = 2\n")
    with pytest.raises(ServiceLost, match="not what the run began with"):
        in_actor.host()


@pytest.mark.parametrize(
    ("name", "entry", "complaint"),
    [
        ("absent", {}, "envs.own: there is no module absent"),
        ("json", {}, "envs.own: json has no `load_environment`"),
        ("obedient", {"args": {"size": 1}}, "envs.own: TypeError: .* unexpected keyword argument 'size'"),
        ("obedient", {"size": 1}, "envs.own.size: is not a key"),
        ("obedient", {"max_tasks": 0}, "envs.own.max_tasks: input should be greater than 0"),
        ("obedient", {"python": "nowhere/python"}, "envs.own.python: there is no program"),
        ("obedient", {"python": "false"}, "envs.own: its process exited with status 1"),
    ],
)
def test_a_bad_entry_is_refused_by_its_key(name, entry, complaint):
    with pytest.raises(InputError, match=complaint), opened(name, **entry) as family:
        family.listed_tasks()


def test_the_eval_dataset_is_held_out_even_where_the_dataset_has_its_rows():
    plan = prepare(compose(*OWN, "+envs.own.args={train: [0, 30], held_out: [25, 35]}"))
    answers = {
        split: {int(task.data["answer"]) for task in plan.prompts.tasks("general", split, 100)}
        for split in ("train", "held_out")
    }
    assert answers == {"train": set(range(25)), "held_out": set(range(25, 35))}


def test_a_benchmark_is_scored_whole_and_is_not_trained_on(command_line, local_actors, ray_instance, tmp_path):
    benchmark = "+envs.own.args={train: [0, 0], held_out: [0, 3]}"
    with pytest.raises(InputError, match="has no tasks to train on"):
        prepare(compose(*OWN, benchmark))
    words = ["+envs.own.verifiers=obedient", benchmark, "env=own", "max_tokens=4", "out=scores"]
    status, _, errors = command_line("eval", pretrained(tmp_path / "model"), *words)
    assert status == 0, errors
    lines = (tmp_path / "scores/replies.jsonl").read_text().splitlines()
    assert [json.loads(line)["prompt"] for line in lines] == ["Say 0.", "Say 1.", "Say 2."]
