import copy
import random
from dataclasses import replace

import pytest
import torch

from ninefold.rl.learner.learner import Learner
from ninefold.rl.learner.losses import LossConfig, imitation_loss, policy_loss
from ninefold.rl.learner.optim import OptimConfig
from ninefold.rl.policy.packing import Row
from support import MODEL_SIZES, make_policy, random_weights


def make_learner(family="llama", config=None, steps=10, **policy):
    policy = make_policy(family, **policy)
    return Learner(policy, random_weights(policy.spec.config), config or OptimConfig(lr=1e-3), steps)


def grouped_rows():
    """Two groups with long prompts, whose members also share starts, repeat each other and skip observations."""
    rng, rows = random.Random(0), []
    for group in range(2):
        prompt = rng.choices(range(32), k=40)
        replies = [rng.choices(range(2), k=rng.randint(1, 12)) for _ in range(5)]
        for reply in [*replies, replies[0]]:
            trained = [40 + index for index in range(len(reply)) if index % 5 < 3]
            rows.append(Row(prompt + reply, group, trained, [rng.gauss() for _ in trained], [-3.5] * len(trained)))
    return rng.sample(rows, len(rows))


def gradients(learner, rows):
    learner.backward(rows, policy_loss(LossConfig()))
    return torch.cat([master.grad.flatten() for master in learner.masters.values()])


@pytest.mark.parametrize("family", MODEL_SIZES)
def test_shared_prompt_gradients_equal_the_plain_ones(family):
    rows, learner = grouped_rows(), make_learner(family)
    plain_rows = [replace(row, group=None) for row in rows]
    shared_nodes, plain_nodes = (sum(len(p.tokens) for p in learner.policy.packs(r)) for r in (rows, plain_rows))
    assert 3 * shared_nodes < plain_nodes
    shared, plain = gradients(learner, rows), gradients(make_learner(family, micro_batch_tokens=16), plain_rows)
    assert plain.norm() > 0.1
    # transformers computes its norms in fp32 whatever the model's type.
    assert (shared - plain).abs().max() < 1e-6


@pytest.mark.parametrize("micro_batch_tokens", [16, 4096])
def test_the_loss_is_a_mean_over_tokens_under_any_split(micro_batch_tokens):
    rows = [Row([1, 2], 0, [1], [1.0]), Row([3, 4, 5, 6], 1, [1, 2, 3], [3.0] * 3)]
    learner = make_learner(micro_batch_tokens=micro_batch_tokens)
    assert learner.backward(rows, lambda logprobs, _, given: given + 0 * logprobs)["loss"] == 2.5


def test_an_end_token_that_is_also_the_filler_is_trained_and_the_filler_is_not():
    seen = []
    make_learner().backward([Row([7, 5, 0], 0, [1, 2])], lambda logprobs, *_: seen.append(len(logprobs)) or logprobs)
    assert seen == [2]


def test_small_updates_add_up_in_the_fp32_master():
    learner = make_learner(config=OptimConfig("adamw", lr=1e-6, max_grad_norm=1e9), steps=100, precision="bf16")

    def gradient_of_one(rows, loss):
        for master in learner.masters.values():
            master.grad = torch.ones_like(master)
        return {}

    learner.backward = gradient_of_one
    for _ in range(100):
        learner.step([Row([1, 2], 0, [1])], imitation_loss)
    assert learner.masters["model.norm.weight"][0].item() == pytest.approx(0.9999, abs=5e-6)


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("kind", ["muon", "adamw"])
def test_it_learns_through_the_quantiser(kind, precision):
    learner = make_learner("qwen3_moe", OptimConfig(kind, lr=1e-2), precision=precision)
    before = copy.deepcopy(learner.masters)
    losses = [learner.step([Row(list(range(12)), 0, range(1, 12))], imitation_loss)["loss"] for _ in range(10)]
    assert losses[-1] < losses[0] / 4
    assert not any(torch.equal(before[name], master) for name, master in learner.masters.items())


def test_a_restored_learner_goes_on_as_the_unbroken_one():
    config, rows = OptimConfig(lr=1e-2, decay_share=1.0), grouped_rows()
    unbroken, restored = make_learner(config=config, steps=4), make_learner(config=config, steps=4)
    for _ in range(2):
        unbroken.step(rows, imitation_loss)
    restored.load_state_dict(copy.deepcopy(unbroken.state_dict()))
    for _ in range(2):
        assert restored.step(rows, imitation_loss) == unbroken.step(rows, imitation_loss)
