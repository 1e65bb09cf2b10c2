"""Requests become segments. The engine is real, and so is the learner, but a script picks the tokens."""

import functools
import itertools
import json
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fake_agent import BASH, opening, results

from ninefold.envs.types import Call
from ninefold.harnesses.messages import Message
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.rl.inference import engine as engines
from ninefold.rl.rollout.types import Rollout, Stop
from ninefold.rl.rollout.worker import run_episodes
from ninefold.rl.training.learners.local import LocalLearner
from ninefold.rl.training.optim.optimizers import OptimConfig
from support.agents import OWN_TASK, OwnAgentFamily, play_own, run, say, trained
from support.episodes import make_rollout
from support.models import make_engine, make_policy, random_weights

START = opening("Fix it.")
CHAT = byte_renderer().chat


def loosely_written(command):
    """A call as no template would write it, so that rendering it again would give other ids."""
    text = byte_renderer().text(run(command)).replace('": "', '":"')
    assert text != byte_renderer().text(run(command))
    return byte_renderer().tokenizer.encode(text, add_special_tokens=False)


SCRIPT = [loosely_written("a"), loosely_written("b"), say("Done.", "Good.")]


def exchange(client, messages, change=lambda reply: reply, **options):
    reply = client.ask(messages, **options)
    return [*messages, change(reply), *results(reply)]


def goes_straight(client, change=lambda reply: reply):
    client.ask(exchange(client, exchange(client, START, change), change))


def drops_its_thinking(client):
    def change(reply):
        assert "Let me see." in reply.values()
        return {"role": "assistant", "content": None, "tool_calls": reply["tool_calls"]}

    goes_straight(client, change)


def writes_calls_anew(client):
    def change(reply):
        function = reply["tool_calls"][0]["function"]
        function["arguments"] = json.dumps(json.loads(function["arguments"]), indent=2)
        return reply

    goes_straight(client, change)


def retries(client):
    messages = exchange(client, START)
    client.ask(messages)
    client.ask(messages)


def compacts(client):
    messages = exchange(client, exchange(client, START))
    client.ask([*opening("Fix it. So far, nothing."), *messages[-2:]])


def edits_a_result(client):
    messages = exchange(client, exchange(client, START))
    messages[3]["content"] = "(cleared)"
    client.ask(messages)


def changes_its_tools(client):
    client.ask(exchange(client, exchange(client, START)), [BASH | {"name": "sh"}])


def asks_on_the_side(client):
    messages = exchange(client, START)
    client.ask([{"role": "user", "content": "Write a title."}], ())
    client.ask(messages)


def asks_side_by_side(client):
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(client.ask, [START, START, opening("Another.")]))


# Each agent, and the turns of the script that each of its segments must train.
AGENTS = {
    goes_straight: [[0, 1, 2]],
    drops_its_thinking: [[0, 1, 2]],
    writes_calls_anew: [[0, 1, 2]],
    retries: [[0, 1], [2]],
    compacts: [[0, 1], [2]],
    edits_a_result: [[0, 1], [2]],
    changes_its_tools: [[0, 1], [2]],
    asks_on_the_side: [[0, 2], [1]],
    asks_side_by_side: [[0], [1], [2]],
}


@functools.cache
def policy():
    return make_policy("qwen3_moe", byte_renderer().vocabulary_size, quantize=False)


def play_with_a_model(monkeypatch, play, script):
    tokens = deque(itertools.chain(*script))

    def sample(logprobs, temperatures, seeds, positions):
        token = tokens.popleft()
        return [token], [logprobs[0, token].item()]

    monkeypatch.setattr(engines, "sample", sample)
    rollout = make_rollout(OWN_TASK)
    engine = make_engine(policy(), byte_renderer().stop_ids, record_routes=True)
    run_episodes([rollout], engine, {"own": OwnAgentFamily(play)}, byte_renderer())
    assert (rollout.crash, rollout.stop) == (None, Stop.FINISHED)
    return rollout


def largest_gap(rollout):
    """The learner's log-probabilities against the engine's, over exactly the sampled tokens."""
    gaps = []

    def loss(tokens):
        gaps.append((tokens.logprobs - tokens.sampling_logprobs).detach())
        return -tokens.logprobs * tokens.advantages

    learner = LocalLearner(policy(), random_weights(policy().spec.config), OptimConfig(), 1)
    learner.backward(rollout.training_samples(1.0), loss)
    assert len(torch.cat(gaps)) == rollout.sampled
    return torch.cat(gaps).abs().max().item()


@pytest.mark.parametrize("play", AGENTS, ids=lambda play: play.__name__)
def test_each_sampled_token_trains_once_with_the_engines_probability(monkeypatch, play):
    rollout = play_with_a_model(monkeypatch, play, SCRIPT)
    samples = rollout.training_samples()
    expected = [[token for turn in turns for token in SCRIPT[turn]] for turns in AGENTS[play]]
    assert [[sample.tokens[position] for position in sample.trained] for sample in samples] == expected
    assert [len(sample.routes) for sample in samples] == [len(sample.tokens) - 1 for sample in samples]
    assert largest_gap(rollout) < 1e-12
    assert Rollout.from_dict(json.loads(json.dumps(rollout.to_dict()))) == rollout


def test_a_turn_ends_at_a_stop_text_as_if_the_engine_had_stopped(monkeypatch):
    def play(client):
        choice = client.choice(START, stop=["Result:"])
        assert (choice["message"]["content"].strip(), choice["finish_reason"]) == ("Act.", "stop")

    rollout = play_with_a_model(monkeypatch, play, [say("Act. Result: made up")])
    (segment,) = rollout.segments
    assert byte_renderer().text(trained(rollout)) == "Act. Result:"
    assert len(segment.routes) == len(segment.tokens) - 1
    assert largest_gap(rollout) < 1e-12


def test_an_episode_has_the_ids_that_a_server_would_render_with_the_effort_last_in_the_system_prompt():
    call = Message("assistant", "", "Let me see.", (Call("bash", {"command": "a"}),))
    history = [call, Message("tool", "ok")] * 2
    prompt = CHAT.prompt([Message("system", "Work.\n\nGo."), Message("user", "Fix it."), *history], [BASH])
    rollout = play_own(goes_straight, [run("a"), run("a"), say()])
    assert [segment.tokens for segment in rollout.segments] == [prompt + say()]
    assert (rollout.state.turns, rollout.state.calls, rollout.state.malformed_calls) == (3, 2, 0)


def test_a_retry_sees_the_very_ids_of_the_first_try():
    first, again = play_own(retries, SCRIPT).segments
    assert again.tokens == first.tokens[: -len(SCRIPT[1])] + SCRIPT[2]


def test_turns_that_the_agent_wrote_are_only_context():
    example = [{"role": "assistant", "content": "An example."}, {"role": "user", "content": "Again."}]

    def play(client):
        client.ask([*exchange(client, START + example), *example])

    rollout = play_own(play, [run("a"), say()])
    (segment,) = rollout.segments
    assert trained(rollout) == run("a") + say()
    assert byte_renderer().text(segment.tokens).count("An example.") == 2


def test_a_turn_of_which_the_agent_gets_only_the_first_call_is_still_known():
    def play(client):
        client.ask(exchange(client, START, parallel_tool_calls=False))

    both = say("", calls=[Call("bash", {"command": "a"}), Call("bash", {"command": "b"})])
    assert len(play_own(play, [both, say()]).segments) == 1


def test_a_malformed_call_is_text_and_is_counted():
    def play(client):
        assert "bash" in client.ask(START)["content"]

    broken = [token for token in run("a") if byte_renderer().text([token]) != "}"]
    rollout = play_own(play, [broken])
    assert (rollout.crash, rollout.state.calls, rollout.state.malformed_calls) == (None, 1, 1)
