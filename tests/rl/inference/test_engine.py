import functools
import itertools
import math
from dataclasses import replace

import pytest
import torch

from ninefold.envs.catalog import FAMILIES
from ninefold.envs.types import ToolError
from ninefold.harnesses.agent_loop import AgentLoop
from ninefold.harnesses.messages import Turn
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.algorithms.losses import sft_loss
from ninefold.rl.inference.engine import GenerationRequest
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy
from ninefold.rl.rollout.worker import run_episodes
from ninefold.rl.training.learners.local import LocalLearner
from ninefold.rl.training.optim.optimizers import OptimConfig
from support.episodes import HERMES, after_steps, make_rollout
from support.models import (
    FUSED_SIZES,
    GENERAL_SIZES,
    PLAIN_SIZES,
    complete,
    fixed_policy,
    make_engine,
    make_policy,
    random_weights,
)
from support.runs import renderer
from support.tasks import make_task


class Talkative(AgentLoop):
    """Answers whatever is said, three times, so that a random policy has long episodes."""

    def read_turn(self):
        heard = f"heard {self.segment.tokens[self.agent.turn_start :]}"[:30]
        return Turn("", (ToolError(heard),) if self.tool_context.state.turns < 4 else ())


def conversations(policy, temperature=1.0, pause_after=None, between=lambda: None, count=6, **engine):
    short_turns = Renderer(renderer().tokenizer, stop_ids=range(0, 1000, 5))
    rollouts = [
        make_rollout(make_task("relay", seed=seed // 4), HERMES, seed // 4, seed, temperature) for seed in range(count)
    ]
    engine = make_engine(policy, short_turns.stop_ids, **engine)
    while any(rollout.stop is None for rollout in rollouts):
        run_episodes(rollouts, engine, FAMILIES, short_turns, after_steps(pause_after), agent_loop=Talkative)
        between()
    return rollouts


@functools.cache
def plain_conversations(family, precision):
    options = {"precision": precision, "quantize": False, "fast_path": False}
    return conversations(make_policy(family, renderer().vocabulary_size, **options))


@functools.cache
def roomy_hybrid():
    policy = make_policy("k3_mini", renderer().vocabulary_size, precision="fp32", quantize=False)
    return policy, conversations(policy, count=12, record_routes=True)


def tokens_of(rollouts):
    return [rollout.segments[0].tokens for rollout in rollouts]


def routes_of(rollouts):
    return [rollout.segments[0].routes.tolist() for rollout in rollouts]


def passes(policy):
    """A list that fills with the size of each forward pass, padding included."""
    sizes, run = [], policy.network.run
    policy.network.run = lambda tree, at: sizes.append(len(tree.tokens)) or run(tree, at)
    return sizes


@pytest.mark.parametrize("family", [*FUSED_SIZES, *GENERAL_SIZES, *PLAIN_SIZES])
def test_engine_and_learner_agree_over_many_turns_with_qat_in_fp64(family, device, request):
    if family not in (*FUSED_SIZES, "gpt2", "mixtral", "phi3", "gemma2", "gpt_oss"):
        request.getfixturevalue("long_trial")
    policy = make_policy(family, renderer().vocabulary_size, device=device)
    rollouts = conversations(policy, temperature=0.8)
    assert {rollout.state.turns for rollout in rollouts} == {4}
    rows = [row for rollout in rollouts for row in rollout.training_samples()]
    for row, logprobs in zip(rows, policy.logprobs(rows, 0.8), strict=True):
        assert logprobs.tolist() == pytest.approx(row.sampling_logprobs, abs=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "fp64"])
@pytest.mark.parametrize("share_prefixes", [True, False])
@pytest.mark.parametrize("family", ["qwen3_moe", "k3_mini", "mixtral"])
def test_the_tree_engine_samples_what_the_plain_one_does(family, precision, share_prefixes, device, request):
    if precision == "fp64" and (family, share_prefixes) != ("qwen3_moe", True):
        request.getfixturevalue("long_trial")
    options = {"vocabulary": renderer().vocabulary_size, "precision": precision, "quantize": False}
    fast = conversations(make_policy(family, share_prefixes=share_prefixes, device=device, **options))
    plain = plain_conversations(family, precision)
    assert tokens_of(fast) == tokens_of(plain)
    for one, other in zip(fast, plain, strict=True):
        assert one.segments[0].logprobs == pytest.approx(other.segments[0].logprobs, abs=1e-4)


@pytest.mark.parametrize("fast_path", [True, False])
def test_pausing_changes_no_token(fast_path):
    policy = make_policy("qwen3_moe", renderer().vocabulary_size, fast_path=fast_path)
    assert tokens_of(conversations(policy, pause_after=3)) == tokens_of(conversations(policy))


@pytest.mark.parametrize("spare", [0, 15, 60])
def test_a_small_cache_takes_more_steps_and_changes_nothing(spare, device):
    policy = make_policy("qwen3_moe", renderer().vocabulary_size, device=device)
    sizes = passes(policy)
    roomy, steps = conversations(policy, record_routes=True), len(sizes)
    tight = conversations(policy, record_routes=True, cache_tokens=max(map(len, tokens_of(roomy))) + spare)
    assert tokens_of(tight) == tokens_of(roomy)
    assert routes_of(tight) == routes_of(roomy)
    assert len(sizes) - steps > steps


@pytest.mark.parametrize(("states", "spare"), [(1, 1000), (5, 1000), (9, 1000), (13, 1000), (64, 15)])
def test_a_hybrid_short_of_states_or_of_nodes_samples_the_same(states, spare, request):
    if states in (1, 9):
        request.getfixturevalue("long_trial")
    policy, roomy = roomy_hybrid()
    tight = conversations(
        policy, count=12, record_routes=True, states=states, cache_tokens=max(map(len, tokens_of(roomy))) + spare
    )
    assert tokens_of(tight) == tokens_of(roomy)
    assert routes_of(tight) == routes_of(roomy)


@pytest.mark.parametrize("family", ["k3_mini", "kimi_linear"])
def test_a_hybrid_hit_goes_back_to_the_last_saved_state_and_equals_the_plain_pass(family, device):
    policy, prompt = make_policy(family, device=device), list(range(32)) * 4
    engine, sizes, plain = make_engine(policy), passes(policy), make_policy(family, fast_path=False)
    # A turn's end has a state. The place where the third context parts from the first has one only after that.
    for context in (prompt, prompt + [7] * 8, prompt[:96] + [5] * 8, prompt[:96] + [6] * 8):
        (done,) = complete(engine, GenerationRequest(0, context, 1, 0, 1.0))
        assert done.logprobs == pytest.approx(
            plain.logprobs([TrainingSample(context + done.tokens, [len(context)])], 1.0)[0], abs=1e-5
        )
    assert sizes == [128, 8, 104, 8]


def test_a_context_that_cannot_fit_is_an_error_and_not_a_hang():
    with pytest.raises(MemoryError, match=r"rollout\.cache_megabytes"):
        complete(make_engine(make_policy(), cache_tokens=8), GenerationRequest(0, [1, 2, 3], 20, 0, 1.0))


def test_when_room_is_short_lower_ids_go_first():
    engine = make_engine(make_policy(), cache_tokens=24)
    for id in (2, 0, 1):
        engine.submit(GenerationRequest(id, [id] * 20, 1, 0, 1.0))
    assert [[completion.id for completion in engine.step()] for _ in range(3)] == [[0], [1], [2]]


@pytest.mark.parametrize(("share_prefixes", "expected"), [(True, [128, 16, 8]), (False, [1024, 1088, 136])])
def test_a_prompt_is_computed_once_for_its_group_its_later_turns_and_other_groups(share_prefixes, expected):
    policy, prompt = make_policy(share_prefixes=share_prefixes), list(range(32)) * 4
    engine, sizes = make_engine(policy), passes(policy)
    first = complete(engine, *(GenerationRequest(id, prompt, 1, id, 1.0) for id in range(8)))
    complete(engine, *(GenerationRequest(c.id, [*prompt, *c.tokens, c.id], 1, c.id, 1.0) for c in first))
    complete(engine, GenerationRequest(9, [*prompt[:125], *[0] * 8], 1, 0, 1.0))
    assert sizes == expected


def chunked_turns(policy, states):
    """Two turns of requests that decode while long contexts, equal or forking, come in."""
    prompt = [token * 7 % 32 for token in range(45)]
    contexts = [[3, 4], prompt, prompt, [*prompt[:20], 1, 1], [*prompt, 6], prompt[:32]]
    engine = make_engine(policy, record_routes=True, states=states)
    first = complete(engine, *(GenerationRequest(id, context, 3, id, 1.0) for id, context in enumerate(contexts)))
    later = (GenerationRequest(c.id, [*contexts[c.id], *c.tokens, *prompt[:18]], 2, c.id, 1.0) for c in first[:3])
    return first + complete(engine, *later)


@pytest.mark.parametrize(("family", "states"), [("qwen3_moe", 1), ("kimi_linear", 64), ("kimi_linear", 3)])
def test_prefill_is_chunked_and_the_chunks_change_nothing(family, states):
    options = {"precision": "fp32", "quantize": False}
    policy = make_policy(family, micro_batch_tokens=16, **options)
    sizes = passes(policy)
    expected = chunked_turns(make_policy(family, **options), 64)
    for one, other in zip(chunked_turns(policy, states), expected, strict=True):
        assert (one.tokens, one.routes.tolist()) == (other.tokens, other.routes.tolist())
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-4)
    assert max(sizes) == 16


@pytest.mark.parametrize("family", ["llama", "kimi_linear"])
def test_a_prompt_of_many_chunks_is_computed_once_for_its_group(family):
    policy = make_policy(family, precision="fp32", micro_batch_tokens=16)
    sizes = passes(policy)
    complete(make_engine(policy), *(GenerationRequest(id, list(range(24)) * 2, 1, id, 1.0) for id in range(8)))
    assert sizes == [16, 16, 16]


def test_replay_trains_each_token_with_the_experts_that_sampled_it(device):
    policy = make_policy("qwen3_moe", renderer().vocabulary_size, device=device)
    weights = random_weights(policy.spec.config)
    routers = [name for name in weights if name.endswith(".gate.weight")]

    def gap(rows):
        masters = {name: weight.clone() for name, weight in weights.items()}
        policy.load(masters)
        return LocalLearner(policy, masters, OptimConfig(), 1).step(rows, sft_loss)["engine_gap"]

    # Routers this faint choose experts and weigh them all alike, so the choice is all that reversing them changes.
    weights.update({name: 1e-9 * weights[name] for name in routers})
    policy.spec.config.norm_topk_prob = True
    policy = Policy(policy.spec)
    policy.load(weights)
    rows = [row for rollout in conversations(policy, record_routes=True) for row in rollout.training_samples()]
    weights.update({name: -weights[name] for name in routers})
    assert gap(rows) < 1e-5
    assert gap([replace(row, routes=row.routes[:0]) for row in rows]) > 0.01


def test_routes_recorded_before_a_pause_are_kept():
    policy, seeds = make_policy("qwen3_moe", renderer().vocabulary_size), itertools.count(1)
    unbroken = conversations(policy, record_routes=True)

    def update():
        policy.load(random_weights(policy.spec.config, next(seeds)))

    for before, after in zip(unbroken, conversations(policy, 1.0, 1, update, record_routes=True), strict=True):
        (segment,), prompt = after.segments, after.segments[0].sampled[0]
        assert (segment.routes[:prompt] == before.segments[0].routes[:prompt]).all()
        assert len(segment.routes) == len(segment.tokens) - 1
        assert segment.versions == list(range(1, len(segment.versions) + 1))


def test_temperature_is_the_same_in_engine_and_learner():
    policy = fixed_policy([0, math.log(3)])
    completions = complete(make_engine(policy, ()), *(GenerationRequest(id, [0], 10, id, 0.5) for id in range(40)))
    completion = completions[0]
    assert completion.logprobs[completion.tokens.index(1)] == pytest.approx(-0.10536, abs=1e-5)
    assert policy.logprobs([TrainingSample([0, 1], [1])], 0.5)[0].item() == pytest.approx(-0.10536, abs=1e-5)
    assert sum(sum(each.tokens) for each in completions) / 400 == pytest.approx(0.9, abs=0.04)


def test_greedy_takes_the_likeliest_token():
    (completion,) = complete(make_engine(fixed_policy([0, 0.1, 0]), ()), GenerationRequest(0, [0], 20, 1, 0))
    assert completion.tokens == [1] * 20


def test_padding_rows_of_the_head_are_never_sampled_or_scored():
    policy = fixed_policy([0] * 10 + [50] * 6, vocabulary=10)
    (completion,) = complete(make_engine(policy, ()), GenerationRequest(0, [0], 100, 1, 1.0))
    assert set(completion.tokens) == set(range(10))
    learnt = policy.logprobs([TrainingSample([0, 9], [1])], 1.0)[0].item()
    assert [completion.logprobs[0], learnt] == pytest.approx([-math.log(10)] * 2)


@pytest.mark.parametrize("fast_path", [True, False])
def test_the_cache_does_not_outlive_an_update(fast_path):
    policy, request = make_policy(fast_path=fast_path), GenerationRequest(0, [1, 2, 3, 4, 5], 6, 7, 1.0)
    engine = make_engine(policy, ())
    (before,) = complete(engine, request)
    policy.load(random_weights(policy.spec.config, seed=1))
    (after,) = complete(engine, request)
    fresh = policy.logprobs([TrainingSample([*request.context, *after.tokens], range(5, 11))], 1.0)[0]
    assert torch.allclose(fresh, torch.tensor(after.logprobs).double(), atol=1e-5)
    assert (before.versions, after.versions) == ([1] * 6, [2] * 6)
