import math

import numpy as np
import pytest

from ninefold.rl.training.learners.expert_plan import ExpertPlan, balanced_shares, homes


def rows_by_rank(loads):
    shares = balanced_shares(np.array(loads), 3)
    return [{expert: rows for expert, rows in enumerate(own) if rows} for own in shares.tolist()]


def test_the_examples_that_were_worked_by_hand():
    assert rows_by_rank([7, 6, 6, 4, 1, 0]) == [{1: 6, 2: 2}, {2: 4, 3: 4}, {0: 7, 4: 1}]
    assert rows_by_rank([9, 6, 5, 2, 1, 1]) == [{0: 3, 1: 5}, {1: 1, 2: 5, 3: 2}, {0: 6, 4: 1, 5: 1}]
    plan = ExpertPlan.of(np.array([[3, 2, 1, 1, 1, 0], [2, 2, 3, 1, 0, 0], [2, 2, 2, 2, 0, 0]]))
    assert np.argwhere(plan.copies).tolist() == [[0, 2], [2, 0]]
    assert plan.home_loads.tolist() == [13, 10, 1]
    # Expert 2's first two rows go to rank 0: rank 0's one, and the first of rank 1's.
    assert plan.transfers()[:, :, 2].tolist() == [[1, 0, 0], [1, 2, 0], [0, 2, 0]]


def test_on_10_000_skewed_loads_each_rank_gets_its_target_with_few_copies():
    rng = np.random.default_rng(0)
    at_the_bound = 0
    for trial in range(10_000):
        ranks, at_home = rng.integers(1, 17, 2)
        popularity = rng.lognormal(sigma=rng.uniform(0, 4), size=ranks * at_home)
        rows = rng.integers(0, 300, ranks) * (rng.random(ranks) < 0.8) if trial % 2 else [rng.integers(1, 300)] * ranks
        counts = rng.multinomial(rows, popularity / popularity.sum())
        plan = ExpertPlan.of(counts)
        each, left_over = divmod(counts.sum(), ranks)
        assert plan.shares.sum(1).tolist() == [each + 1] * left_over + [each] * (ranks - left_over)
        assert plan.shares.min() >= 0
        assert plan.copies.sum(1).max() <= at_home
        assert plan.copies.reshape(ranks, ranks, -1).any(2).sum(1).max() <= 1
        transfers = plan.transfers()
        assert (transfers.sum(1) == counts).all()
        assert (transfers.sum(0) == plan.shares).all()
        at_the_bound += plan.copies.sum(1).max() == at_home
    assert at_the_bound > 100


@pytest.mark.parametrize(("ranks", "experts"), [(4, 16), (8, 256)])
def test_a_rank_whose_experts_are_idle_needs_nearly_as_many_copies_as_the_bound(ranks, experts):
    loads = 840 * ~homes(ranks, experts)[0]
    plan = ExpertPlan.of(np.tile(loads, (ranks, 1)))
    assert plan.copies[0].sum() == math.ceil(experts * (ranks - 1) / ranks**2)


def test_without_balancing_every_row_goes_home():
    plan = ExpertPlan.of(np.array([[5, 1, 0, 0], [4, 0, 1, 1]]), balance=False)
    assert plan.shares.tolist() == [[9, 1, 0, 0], [0, 0, 1, 1]]
    assert not plan.copies.any()
