"""Where samples are cut into micro-batches, and what that costs in nodes."""

import random

import pytest
import torch

from ninefold.rl.models.packing import TrainingSample, most_nodes, pack
from support.models import random_samples

CPU = torch.device("cpu")


def group(first, prompt, reply, rows=8):
    return [TrainingSample([first] * prompt + [row] * (reply + 1), [prompt + reply]) for row in range(rows)]


def nodes(samples, max_tokens, max_context):
    return [batch.nodes for batch in pack(samples, max_tokens, True, False, CPU, max_context)]


@pytest.mark.parametrize("prompt", [2049, 3500, 4000, 4096, 4200, 7000])
def test_a_long_prompt_is_computed_once_for_its_group(prompt):
    samples = group(10, 20, 10, rows=2) + group(11, prompt, 500) + group(12, prompt, 500) + group(13, 20, 10)
    assert nodes(samples, 4096, 8192) == [40, prompt + 4000, prompt + 4000, 100]


def test_a_group_that_is_too_large_for_the_bound_repeats_its_prompt_as_seldom_as_it_can():
    assert nodes(group(10, 5000, 1500), 4096, 8192) == [11_000, 11_000]


def test_a_short_prompt_stretches_no_micro_batch():
    assert nodes(group(10, 2048, 500), 4096, 8192) == [4048, 4048]


def test_under_a_long_prompt_that_all_share_the_cuts_fall_between_groups():
    rows = [row for first in range(10, 14) for row in group(first, 300, 50)]
    samples = [TrainingSample([9] * 600 + row.tokens, [600 + row.trained[0]]) for row in rows]
    assert nodes(samples, 1024, 1200) == [2000, 2000]


@pytest.mark.parametrize("share", [True, False])
def test_micro_batches_hold_every_sample_once_and_keep_within_the_stated_bound(share):
    rng = random.Random(0)
    reached = 0
    for _ in range(100):
        max_tokens = rng.randint(16, 300)
        max_context = rng.randint(8, 200)
        samples = random_samples(rng, 20, max_context)
        batches = list(pack(samples, max_tokens, share, False, CPU, max_context))
        assert sorted(index for batch in batches for index in batch.indices) == list(range(20))
        largest = max(len(batch.tokens) for batch in batches)
        assert largest <= most_nodes(max_tokens, max_context, share)
        reached += largest == most_nodes(max_tokens, max_context, share)
    assert reached >= 5


def test_the_cost_counts_nodes_and_attended_pairs_and_builds_no_tensor():
    samples = group(10, 3000, 1000, rows=2)
    (batch,) = pack(samples, 8192, True, False, CPU, None)
    cost = batch.cost
    assert not any(isinstance(value, torch.Tensor) for value in vars(batch).values())
    pairs = int((batch.positions[:5000] + 1).sum())
    assert cost == 5000 + pairs / 8192
