"""Limits and outcomes of an episode that is driven by requests."""

import contextlib
import threading

import pytest
from fake_agent import Client, Refused, opening
from fake_vllm import FakeVllm

from ninefold.core.errors import ServiceLost
from ninefold.envs.catalog import FAMILIES
from ninefold.envs.outside_agent import AgentCutOff
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.rl.algorithms.rewards import reward
from ninefold.rl.inference.vllm.client import VllmClient
from ninefold.rl.inference.vllm.engine import VllmEngine
from ninefold.rl.rollout.gateway import episode
from ninefold.rl.rollout.types import Stop
from ninefold.rl.rollout.weight_sync import write_served
from ninefold.rl.rollout.worker import run_episodes
from support.agents import OWN_TASK, OwnAgentFamily, TurnEngine, play_own, say
from support.episodes import make_rollout
from support.models import make_policy

START = opening("Fix it.")
TURN = say("123456789")


def asks_thrice(client):
    """Three new contexts. It claims full marks even if it is refused."""
    with contextlib.suppress(Refused):
        for _ in range(3):
            client.ask(START)
    return "1"


@pytest.mark.parametrize(
    ("limits", "stop", "sampled", "expected"),
    [
        ({"budget": 30}, Stop.FINISHED, 30, 1),
        ({"budget": 29}, Stop.FINISHED, 30, -1),
        ({"budget": 14}, Stop.BUDGET, 15, -1),
        ({"max_tokens": 30}, Stop.FINISHED, 30, 1),
        ({"max_tokens": 20}, Stop.CAP, 20, -1),
        ({"max_tokens": 14}, Stop.CAP, 14, -1),
        ({"max_reply_tokens": 12}, Stop.CAP, 14, -1),
    ],
)
def test_limits_hold_across_segments(limits, stop, sampled, expected):
    rollout = play_own(asks_thrice, [TURN] * 3, **limits)
    assert (rollout.stop, rollout.sampled, reward(rollout)) == (stop, sampled, expected)


def test_a_request_past_the_context_cuts_the_episode_off_whatever_the_agent_does_next():
    refusals = []

    def play(client):
        client.ask(START)
        for messages in (opening("x" * 2000), START):
            with pytest.raises(Refused) as refusal:
                client.ask(messages)
            refusals.append(refusal.value.args)
        raise ServiceLost("an excuse")

    rollout = play_own(play, [TURN] * 2)
    assert (rollout.stop, len(rollout.segments), reward(rollout)) == (Stop.CAP, 1, -1)
    assert [(status, "maximum context length" in text) for status, text in refusals] == [(400, True)] * 2


def test_a_request_too_large_to_read_cuts_the_episode_off_too():
    def play(client):
        client.ask(START)
        client.ask(opening("x" * (9 << 20)))

    rollout = play_own(play, [TURN] * 2)
    assert (rollout.stop, reward(rollout)) == (Stop.CAP, -1)


def test_the_tokens_in_all_segments_are_capped():
    def play(client):
        with contextlib.suppress(Refused):
            while True:
                client.ask(opening("x" * 1500), tools=(), max_tokens=1)

    rollout = play_own(play, [TURN] * 100)
    assert rollout.stop is Stop.CAP
    assert 32 <= sum(len(segment.tokens) for segment in rollout.segments) / rollout.limits.max_context < 33


def test_the_number_of_segments_is_capped(monkeypatch):
    monkeypatch.setattr(episode, "_MAX_SEGMENTS", 2)
    rollout = play_own(asks_thrice, [TURN] * 3)
    assert (rollout.stop, len(rollout.segments)) == (Stop.CAP, 2)


def test_the_agent_may_ask_for_fewer_tokens_but_sets_no_temperature_or_seed():
    def play(client):
        for _ in range(2):
            choice = client.choice(START, max_tokens=4, temperature=0, seed=7, presence_penalty=1.5)
            assert (choice["message"]["content"], choice["finish_reason"]) == ("1234", "length")

    rollout = make_rollout(OWN_TASK, seed=5, temperature=0.7)
    engine = TurnEngine([TURN] * 2)
    run_episodes([rollout], engine, {"own": OwnAgentFamily(play)}, byte_renderer())
    first, second = engine.requests[0]
    assert (rollout.crash, rollout.stop) == (None, Stop.FINISHED)
    assert (first.temperature, second.temperature, first.seed) == (0.7, 0.7, 5)
    assert second.seed not in (5, 7)


@pytest.mark.parametrize(
    ("error", "stop", "expected"),
    [(ValueError("oops"), Stop.CRASHED, 0), (SystemExit("oops"), Stop.CRASHED, 0), (AgentCutOff("oops"), Stop.CAP, -1)],
)
def test_an_agent_that_fails_after_a_reply_is_still_trained(error, stop, expected):
    def play(client):
        client.ask(START)
        raise error

    rollout = play_own(play, [TURN])
    assert (rollout.stop, reward(rollout), rollout.sampled) == (stop, expected, len(TURN))
    assert "oops" in rollout.crash


def test_a_turn_that_cannot_be_read_fails_only_its_own_episode(monkeypatch):
    renderer = byte_renderer()
    monkeypatch.setattr(renderer.chat, "read", lambda *_: 1 / 0)
    rollout = make_rollout(OWN_TASK)
    run_episodes([rollout], TurnEngine([TURN]), {"own": OwnAgentFamily(asks_thrice)}, renderer)
    assert (rollout.stop, rollout.score, rollout.sampled) == (Stop.CRASHED, 0, len(TURN))


def test_an_agent_that_never_asks_gets_no_score():
    rollout = play_own(lambda client: "1", [])
    assert (rollout.lost, rollout.crash) == (True, "the agent ended with no request that could be answered")


def test_a_request_with_another_key_is_refused_and_samples_nothing():
    def play(client):
        Client(client.url.geturl(), "another").ask(START)

    rollout = play_own(play, [TURN])
    assert rollout.lost
    assert "401" in rollout.crash


def test_an_agent_that_will_not_return_does_not_hold_up_the_batch(monkeypatch):
    monkeypatch.setattr(episode, "SECONDS_TO_RETURN", 0.05)
    released = threading.Event()

    def play(client):
        asks_thrice(client)
        released.wait()

    try:
        assert play_own(play, [TURN] * 3, budget=3).stop is Stop.BUDGET
    finally:
        released.set()


@pytest.mark.parametrize("tool_threads", [0, 2])
def test_a_pause_waits_for_the_outside_agents_and_then_takes_the_simulated_episodes(tool_threads):
    class Slow(TurnEngine):
        """Gives the simulated episode one token of a turn at a time."""

        def step(self):
            self._scripts[0].append(TURN[:1])
            return super().step()

    simulated = make_rollout(max_tokens=10**6, max_context=10**6)
    outside = make_rollout(OWN_TASK)
    families = {**FAMILIES, "own": OwnAgentFamily(asks_thrice)}
    run_episodes([simulated, outside], Slow([], [TURN] * 3), families, byte_renderer(), lambda: True, tool_threads)
    assert (simulated.stop, simulated.sampled > 0) == (None, True)
    assert (outside.stop, outside.score) == (Stop.FINISHED, 1)


def test_vllm_samples_for_an_outside_agent_and_a_simulated_episode_in_one_batch(tmp_path):
    def play(client):
        for _ in range(2):
            client.ask(START, (), max_tokens=3)
        return "1"

    renderer = byte_renderer()
    write_served(tmp_path / "model", make_policy("llama", renderer.vocabulary_size, precision="fp32"), renderer)
    rollouts = [make_rollout(OWN_TASK), make_rollout(max_tokens=4)]
    with FakeVllm(tmp_path / "model") as server:
        engine = VllmEngine(VllmClient(server.url, 120), renderer.stop_ids, 4)
        run_episodes(rollouts, engine, {**FAMILIES, "own": OwnAgentFamily(play)}, renderer)
        server.shutdown()
    assert [(each.stop, each.sampled, each.score) for each in rollouts] == [(Stop.FINISHED, 6, 1), (Stop.CAP, 4, 0)]
