import math
from dataclasses import dataclass

import pytest
import torch

from ninefold.envs.catalog import FAMILIES
from ninefold.harnesses.codec import Codec
from ninefold.harnesses.harness import Harness, HarnessState
from ninefold.harnesses.messages import results
from ninefold.rl.policy.packing import Row
from ninefold.rl.rollout.engine import Request, TorchEngine
from ninefold.rl.rollout.worker import play
from support import MODEL_SIZES, codec, fixed_policy, make_policy, make_rollout, make_task, random_weights


@dataclass(frozen=True)
class Talkative(Harness):
    """Answers whatever is said, three times, so that a random policy has long episodes."""

    def advance(self, state, pieces, env):
        return HarnessState(state.turns + 1), results([f"Heard {pieces}"[:30]]) if state.turns < 3 else None


def complete(engine, *requests):
    for request in requests:
        engine.submit(request)
    done = []
    while len(done) < len(requests):
        done += engine.step()
    return sorted(done, key=lambda completion: completion.id)


def conversations(policy, temperature=1.0, pause_after=None):
    short_turns = Codec(codec().tokenizer, stop_ids=range(0, 1000, 5))
    rollouts = [
        make_rollout(make_task("relay", seed=seed // 4), Talkative("full", "hermes"), seed // 4, seed, temperature)
        for seed in range(12)
    ]
    while any(rollout.stop is None for rollout in rollouts):
        play(rollouts, TorchEngine(policy, short_turns.stop_ids), FAMILIES, short_turns, pause_after)
    return rollouts


@pytest.mark.parametrize("family", MODEL_SIZES)
def test_engine_and_learner_agree_over_many_turns_with_qat_in_fp64(family):
    policy = make_policy(family, codec().vocabulary_size)
    rollouts = conversations(policy, temperature=0.8)
    assert {rollout.state.turns for rollout in rollouts} == {4}
    rows = [row for rollout in rollouts for row in rollout.rows()]
    for row, logprobs in zip(rows, policy.logprobs(rows, 0.8), strict=True):
        assert logprobs.tolist() == pytest.approx(row.sampling_logprobs, abs=1e-4)


def test_pausing_changes_no_token():
    policy = make_policy("qwen3_moe", codec().vocabulary_size)
    unbroken, paused = ([r.segments[0].tokens for r in conversations(policy, pause_after=n)] for n in (None, 3))
    assert paused == unbroken


def test_a_shared_prompt_and_earlier_turns_are_computed_once():
    policy, computed = make_policy(), []
    policy.model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: computed.append(inputs[0].numel()))
    engine, prompt = TorchEngine(policy, ()), list(range(32)) * 4
    first = complete(engine, *(Request(id, 0, prompt, 1, id, 1.0) for id in range(8)))
    complete(engine, *(Request(c.id, 0, [*prompt, *c.tokens, c.id], 1, c.id, 1.0) for c in first))
    assert computed == [128, 16]


def test_temperature_is_the_same_in_engine_and_learner():
    policy = fixed_policy([0, math.log(3)])
    (completion,) = complete(TorchEngine(policy, ()), Request(0, 0, [0], 400, 1, 0.5))
    assert completion.logprobs[completion.tokens.index(1)] == pytest.approx(-0.10536, abs=1e-5)
    assert policy.logprobs([Row([0, 1], 0, [1])], 0.5)[0].item() == pytest.approx(-0.10536, abs=1e-5)
    assert sum(completion.tokens) / 400 == pytest.approx(0.9, abs=0.04)


def test_greedy_takes_the_likeliest_token():
    (completion,) = complete(TorchEngine(fixed_policy([0, 0.1, 0]), ()), Request(0, 0, [0], 20, 1, 0))
    assert completion.tokens == [1] * 20


def test_padding_rows_of_the_head_are_never_sampled_or_scored():
    policy = fixed_policy([0] * 10 + [50] * 6, vocabulary=10)
    (completion,) = complete(TorchEngine(policy, ()), Request(0, 0, [0], 100, 1, 1.0))
    assert set(completion.tokens) == set(range(10))
    learnt = policy.logprobs([Row([0, 9], 0, [1])], 1.0)[0].item()
    assert [completion.logprobs[0], learnt] == pytest.approx([-math.log(10)] * 2)


def test_the_cache_does_not_outlive_an_update():
    policy, request = make_policy(), Request(0, 0, [1, 2, 3, 4, 5], 6, 7, 1.0)
    engine = TorchEngine(policy, ())
    (before,) = complete(engine, request)
    policy.load(random_weights(policy.spec.config, seed=1))
    (after,) = complete(engine, request)
    fresh = policy.logprobs([Row([*request.context, *after.tokens], 0, range(5, 11))], 1.0)[0]
    assert torch.allclose(fresh, torch.tensor(after.logprobs).double(), atol=1e-5)
    assert (before.versions, after.versions) == ([1] * 6, [2] * 6)
