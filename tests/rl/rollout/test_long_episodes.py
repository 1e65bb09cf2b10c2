import functools
import json
import sys
import tracemalloc

import pytest
import torch

from ninefold.envs.catalog import FAMILIES
from ninefold.envs.types import Call
from ninefold.harnesses.formats import FORMATS
from ninefold.harnesses.harness import ContextPolicy, Harness, Subagents
from ninefold.rl.inference import engine as engines
from ninefold.rl.rollout.episode import Episode
from ninefold.rl.rollout.types import Rollout, Stop
from ninefold.rl.rollout.worker import run_episodes
from ninefold.rl.training.learners.local import LocalLearner
from ninefold.rl.training.optim.optimizers import OptimConfig
from support.episodes import after_steps, make_rollout
from support.models import make_engine, make_policy, random_weights
from support.runs import renderer
from support.tasks import make_task

WINDOW = 420
STATUS = Call("status", {"person": "ada"})


def turn(*calls):
    return renderer().turn(FORMATS["hermes"].render(calls))


def deep_rollout(**limits):
    context = ContextPolicy(compaction="head_summary_tail", compact_at=0.6, tail=0.1)
    harness = Harness("deep", "You get tasks done.", context=context, subagents=Subagents(depth=1))
    return make_rollout(make_task("relay"), harness, **{"max_tokens": 5000, "max_context": WINDOW} | limits)


def next_turn(state):
    """Works until one compaction, delegates, and works on until a second."""
    if state.agents[-1].summarizing:
        return renderer().turn(("So far, nothing.",))
    if len(state.agents) > 1:
        return turn(STATUS) if not state.agents[-1].exchanges else renderer().turn(("She is in.",))
    if state.compactions == 1 and not state.subagents:
        return turn(Call("delegate", {"brief": "Is ada in?"}), STATUS)
    return turn(STATUS) if state.compactions < 2 else renderer().turn(("Done.",))


@pytest.fixture
def steered(monkeypatch):
    """Plays with the real engine, which computes every probability, while `next_turn` picks the tokens."""
    said = []

    def run(rollout, policy, enough=lambda: False):
        def sample(logprobs, temperatures, seeds, positions):
            said.append(next_turn(rollout.state)[positions[0] - rollout.state.agents[-1].turn_start])
            return [said[-1]], [logprobs[0, said[-1]].item()]

        monkeypatch.setattr(engines, "sample", sample)
        run_episodes(
            [rollout], make_engine(policy, renderer().stop_ids, record_routes=True), FAMILIES, renderer(), enough
        )
        return rollout

    run.said = said
    return run


@functools.cache
def policy():
    return make_policy("qwen3_moe", renderer().vocabulary_size)


def test_two_compactions_and_a_sub_agent_train_each_sampled_token_once_with_parity(steered):
    rollout = steered(deep_rollout(), policy())
    assert (rollout.stop, rollout.state.compactions, rollout.state.subagents) == (Stop.FINISHED, 2, 1)
    rows = rollout.training_samples(1.0)
    assert len(rows) == 4
    assert sorted(row.tokens[position] for row in rows for position in row.trained) == sorted(steered.said)
    assert rollout.spent == len(steered.said)

    gaps = []

    def loss(tokens):
        gaps.append((tokens.logprobs - tokens.sampling_logprobs).detach())
        return -tokens.logprobs * tokens.advantages

    LocalLearner(policy(), random_weights(policy().spec.config), OptimConfig(), 1).backward(rows, loss)
    assert len(torch.cat(gaps)) == len(steered.said)
    assert torch.cat(gaps).abs().max() < 1e-4


def test_a_pause_through_json_changes_nothing_even_inside_the_sub_agent(steered):
    rollout, depths = deep_rollout(), set()
    while rollout.stop is None:
        depths.add(len(rollout.state.agents))
        rollout = Rollout.from_dict(json.loads(json.dumps(steered(rollout, policy(), after_steps(5)).to_dict())))
    whole = steered(deep_rollout(), policy())
    assert 2 in depths
    for paused, unpaused in zip(rollout.segments, whole.segments, strict=True):
        assert paused.logprobs == pytest.approx(unpaused.logprobs, abs=1e-4)
        paused.logprobs = unpaused.logprobs
    assert rollout == whole


def test_a_sub_agent_spends_its_parents_budget(steered):
    rollout = deep_rollout()
    steered(rollout, policy(), lambda: len(rollout.state.agents) == 2)
    capped = steered(deep_rollout(budget=rollout.spent + 3), policy())
    assert (capped.stop, len(capped.state.agents), capped.spent) == (Stop.BUDGET, 2, rollout.spent + 4)


def cost(calls, context, window, trace=True):
    """Lines of Python run, bytes allocated and let go again, and bytes kept."""
    rollout = make_rollout(
        make_task("relay"), Harness("long", "", context=context), max_tokens=10**9, max_context=window
    )
    episode, call, summary = (
        Episode(rollout, FAMILIES["relay"], renderer()),
        turn(STATUS),
        renderer().turn(("Nothing.",)),
    )
    lines = passing = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    if trace:
        tracemalloc.start()
        sys.settrace(count)
    try:
        while rollout.state.turns - rollout.state.compactions < calls:
            tokens = summary if rollout.state.agents[-1].summarizing else call
            tracemalloc.reset_peak()
            episode.request(0)
            episode.accept(engines.Completion(0, tokens, [0.0] * len(tokens), [1] * len(tokens)))
            now, peak = tracemalloc.get_traced_memory()
            passing += peak - now
    finally:
        sys.settrace(None)
        tracemalloc.stop()
    assert (rollout.stop, rollout.state.malformed_calls) == (None, 0)
    return lines, passing, now


@pytest.mark.parametrize(
    ("context", "window"),
    [(ContextPolicy(), 10**6), (ContextPolicy(0.5, "head_summary_tail"), 1000)],
    ids=["keep all", "clear and compact"],
)
def test_the_cost_of_many_calls_is_linear(context, window, thorough):
    calls = 500 if thorough else 200
    # Whatever is set up at its first use would be very slow to trace.
    cost(100, context, window, trace=False)
    for short, long in zip(cost(calls, context, window), cost(4 * calls, context, window), strict=True):
        assert long < 5 * short
