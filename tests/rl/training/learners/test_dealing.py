import random

from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.training.learners.dealing import Pack, deal, lockstep_cost
from support.models import model_config

SPEC = PolicySpec(model_config(), 32, False, micro_batch_tokens=8192, max_context=32768)


def long_tailed(groups, seed=0):
    """Groups of eight replies to a prompt of 500 tokens. The median reply has 2,000, and the longest 32,000."""
    rng = random.Random(seed)
    samples = []
    for group in range(groups):
        for member in range(8):
            length = min(32000, 1 + int(2000 * rng.lognormvariate(0, 1)))
            samples.append(TrainingSample([group] * 500 + [member] * length, range(500, 500 + length)))
    return samples


def in_turn(samples):
    return [Pack(batch.cost, batch.indices) for batch in Policy(SPEC, weightless=True).micro_batches(samples)]


def test_ranks_wait_far_less_for_each_other_than_when_dealt_to_in_turn():
    samples = long_tailed(32)
    even = sum(pack.cost for pack in in_turn(samples)) / 8
    packs = deal(samples, SPEC, 8)
    assert lockstep_cost(in_turn(samples), 8) > 1.9 * even
    assert lockstep_cost(packs, 8) < 1.4 * even
    assert sorted(index for pack in packs for index in pack.indices) == list(range(len(samples)))


def test_samples_that_fit_one_micro_batch_still_give_every_rank_work():
    samples = [TrainingSample([0] * 10 + [member] * 100, range(10, 110)) for member in range(16)]
    assert len(in_turn(samples)) == 1
    assert [len(pack.indices) for pack in deal(samples, SPEC, 8)] == [2] * 8


def test_a_pack_is_not_halved_if_both_halves_would_be_nearly_as_long():
    group = [TrainingSample([0] * 8000 + [member] * 2, [8001]) for member in range(2)]
    samples = [*group, TrainingSample([1] * 7900, [7899]), TrainingSample([2] * 400, [399])]
    assert [pack.indices for pack in deal(samples, SPEC, 2)] == [[0, 1], [2], [3]]


def test_samples_with_no_trained_token_are_dealt_to_nobody():
    assert deal([TrainingSample([1, 2], [])], SPEC, 2) == []
