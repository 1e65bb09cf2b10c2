"""The one rule: what follows from the policy's output scores 0, and only a lost service is left out."""

import contextlib
import json
import signal
import time
from dataclasses import replace
from decimal import Decimal

import httpx
import numpy as np
import own_code
import pytest
import requests

from ninefold import Call, ServiceLost
from ninefold.envs.catalog import build_families
from ninefold.envs.sandboxes.shells import SandboxConfig
from ninefold.envs.types import Task
from ninefold.harnesses.formats import FORMATS
from ninefold.harnesses.modules import load_modules
from ninefold.rl.algorithms.metrics import rollout_metrics
from ninefold.rl.algorithms.rewards import reward
from ninefold.rl.rollout.buffer import PauseCondition
from ninefold.rl.rollout.failures import FailureMonitor
from ninefold.rl.rollout.heartbeat import Heartbeat
from ninefold.rl.rollout.types import Stop
from ninefold.rl.rollout.worker import RolloutConfig, RolloutWorker, run_episodes
from support.episodes import HERMES, ScriptedEngine, finished_rollout, make_rollout
from support.runs import renderer

WAYS_TO_FAIL = {
    "raises": "ZeroDivisionError: division by zero (own_code.py, line",
    "exits": "raised SystemExit(0) (own_code.py, line",
    "sleeps": "took more than rollout.call_timeout=0.2 seconds",
    "spins": "took more than rollout.call_timeout=0.2 seconds",
    "ignores": "took more than rollout.call_timeout=0.2 seconds",
}
BAD_SCORES = {"nothing": "not None", "nan": "not nan", "words": "not '1'"}


@pytest.fixture
def moods(monkeypatch, call_rules):
    """What `own_code` does on each prompt. A test may add to it."""
    call_rules.seconds = 0.2
    monkeypatch.setattr(own_code, "MOODS", dict(own_code.MOODS))
    return own_code.MOODS


def family(**entry):
    return build_families(SandboxConfig(), custom={"own": entry})


def reply():
    return renderer().turn(("Done.",))


def call_then_reply():
    return renderer().turn(FORMATS["hermes"].render([Call("act")])) + reply()


def rewarded(*prompts, **limits):
    rollouts = [make_rollout(Task("own", prompt, prompt, {}), **limits) for prompt in prompts]
    run_episodes(
        rollouts, ScriptedEngine(*[reply()] * len(prompts)), family(reward={"_target_": "own_code.moody"}), renderer()
    )
    return rollouts


def acted(*prompts, threads=0, harness=HERMES):
    rollouts = [make_rollout(Task("own", prompt, prompt, {}), harness) for prompt in prompts]
    engine = ScriptedEngine(*[call_then_reply()] * len(prompts))
    run_episodes(rollouts, engine, family(_target_="own_code.Moody"), renderer(), tool_threads=threads)
    return rollouts


@pytest.mark.parametrize(("mood", "words"), (WAYS_TO_FAIL | BAD_SCORES).items())
def test_a_reward_that_fails_costs_one_episode(moods, mood, words):
    failed, sound = rewarded(mood, "fine")
    assert [(failed.score, failed.crashed), (sound.score, sound.crashed)] == [(0, True), (1, False)]
    assert words in failed.crash
    assert [rollout_metrics([failed, sound])[key] for key in ("score", "crashed", "lost")] == [0.5, 1, 0]


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize(("mood", "words"), WAYS_TO_FAIL.items())
def test_a_tool_that_fails_costs_one_episode(moods, mood, words, threads):
    failed, sound = acted(mood, "fine", threads=threads)
    assert [(failed.stop, failed.score), (sound.stop, sound.score)] == [(Stop.CRASHED, 0), (Stop.FINISHED, 1)]
    assert words in failed.crash


@pytest.mark.parametrize("limits", [{"budget": 1}, {"max_tokens": 1}])
def test_a_crash_does_not_excuse_an_overrun(moods, limits):
    (rollout,) = rewarded("raises", **limits)
    assert (rollout.crashed, reward(rollout)) == (True, -1)


@pytest.mark.parametrize("score", [-1, 2, -1e6, True, np.float32(7.5), np.bool_(True), Decimal("2.5")])
def test_a_reward_may_be_any_finite_number(moods, score):
    moods["given"] = lambda: score
    (rollout,) = rewarded("given")
    assert (reward(rollout), rollout.crashed) == (float(score), False)


def test_a_reward_may_set_alarms_of_its_own(moods):
    moods["alarms"] = lambda: signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM)) is not None
    moods["alarms and sleeps"] = lambda: signal.alarm(0) or time.sleep(60)
    assert [rollout.score for rollout in rewarded("alarms", "alarms and sleeps")] == [1, 0]


def test_a_set_left_in_the_state_fails_its_episode_which_can_still_be_saved(moods):
    moods["set"] = set
    (rollout,) = acted("set")
    assert (rollout.score, rollout.crashed) == (0, True)
    assert "its state does not survive JSON" in json.loads(json.dumps(rollout.to_dict()))["crash"]


@pytest.mark.parametrize("mood", ["exits", "sleeps", "set"])
def test_a_harness_module_is_held_to_the_same_rule(moods, mood):
    moods["set"] = set
    load_modules({"moody": {"_target_": "own_code.MoodyModule", "mood": mood}}, "modules")
    (rollout,) = acted("fine", harness=replace(HERMES, modules=("moody",)))
    assert (rollout.score, rollout.crashed) == (0, True)
    assert json.dumps(rollout.to_dict())


def down_for(calls):
    """A service that fails so many calls, and the list of those that it got."""
    got = []

    def service():
        got.append(None)
        if len(got) <= calls:
            raise ServiceLost("the database is down")
        return 1

    return service, got


@pytest.mark.parametrize("run", [rewarded, acted])
def test_a_service_that_comes_back_costs_nothing(moods, run):
    moods["flaky"], got = down_for(3)
    (rollout,) = run("flaky")
    assert (rollout.score, rollout.crash, len(got)) == (1, None, 4)


@pytest.mark.parametrize("run", [rewarded, acted])
def test_a_service_that_stays_down_is_waited_for_once_and_its_episodes_are_left_out(moods, run):
    moods["down"], got = down_for(99)
    rollouts = run("down", "down", "down", "fine")
    assert [rollout.lost for rollout in rollouts] == [True, True, True, False]
    assert len(got) == 4 + 1 + 1
    assert [rollout_metrics(rollouts)[key] for key in ("score", "crashed", "lost")] == [1, 0, 3]


@pytest.mark.parametrize(("lost", "total", "stops"), [(5, 100, False), (6, 100, True), (1, 8, False), (1, 1, True)])
def test_past_a_small_share_of_lost_episodes_the_run_stops(lost, total, stops, caplog):
    batch = [finished_rollout(key=f"Task {number}.") for number in range(total)]
    for rollout in batch[:lost]:
        rollout.lose("the database is down")
    if stops:
        with pytest.raises(ServiceLost, match=r"rollout.max_lost=0.05.*'Task 0.': the database is down"):
            FailureMonitor(0.05).review(batch)
    else:
        FailureMonitor(0.05).review(batch)
        assert f"{lost} of {total} episodes lost a service" in caplog.text


def test_one_task_that_cannot_start_does_not_stop_the_run():
    batch = [make_rollout() for _ in range(8)] + [finished_rollout(key=str(number // 8)) for number in range(120)]
    for rollout in batch[:8]:
        rollout.fail("start() raised")
    assert FailureMonitor(0.05).review(batch) is None
    with pytest.raises(ServiceLost, match="8 of 128 episodes could not start"):
        FailureMonitor(0).review(batch)


def test_a_raise_on_the_empty_reply_to_a_prompt_that_does_not_fit_is_an_ordinary_crash(moods):
    (rollout,) = rewarded("raises", max_context=2)
    FailureMonitor(0).review([rollout])
    assert (rollout.sampled, rollout.crashed) == (0, True)


@pytest.mark.parametrize(("reply", "stops"), [(503, True), (429, True), (None, True), (400, False)])
@pytest.mark.parametrize("post", [httpx.post, requests.post])
def test_a_graders_outage_stops_the_run_even_if_it_is_not_declared(moods, call_rules, endpoint, post, reply, stops):
    call_rules.seconds = 60
    endpoint.reply = lambda request: reply
    if reply is None:
        endpoint.shutdown()
        endpoint.server_close()
    moods["asks"] = lambda: post(endpoint.url, json={"messages": []}).raise_for_status()
    (rollout,) = rewarded("asks")
    assert (rollout.score, rollout.crashed) == (0, True)
    with pytest.raises(ServiceLost, match="met a network error") if stops else contextlib.nullcontext():
        FailureMonitor(0.05).review([rollout])


def test_a_whole_batch_of_crashes_goes_on_and_each_cause_is_logged_with_its_task(moods, caplog):
    failures = FailureMonitor(0.05)
    for _ in range(9):
        failures.review(rewarded("raises", "raises"))
    failures.review(rewarded("raises", "exits"))
    assert caplog.text.count("2 of 2 episodes crashed, and score 0. On the own task 'raises': ZeroDivision") == 5
    assert "1 of 2 episodes crashed, and score 0. On the own task 'exits'" in caplog.text


@pytest.mark.parametrize("can_pause", [True, False])
def test_an_environment_may_refuse_to_be_paused(can_pause, local_actors):
    known = family(_target_="own_code.Moody")
    known["own"].can_pause = can_pause
    worker = RolloutWorker(RolloutConfig(), renderer(), known)
    worker._engine = ScriptedEngine(reply(), call_then_reply())
    rollouts = [make_rollout(Task("own", "fine", "fine", {}), group=group) for group in range(2)]
    worker._run_rollouts(rollouts, PauseCondition(0.5), Heartbeat())
    assert [rollout.stop for rollout in rollouts] == [Stop.FINISHED, None if can_pause else Stop.FINISHED]
