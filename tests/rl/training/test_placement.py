import pytest

from ninefold.core.cluster import Resources
from ninefold.core.errors import InputError
from ninefold.rl.rollout.worker import RolloutConfig
from ninefold.rl.training.learners.base import LearnerConfig
from ninefold.rl.training.placement import PlacementConfig, place


def placed(nodes, mode="colocated", chains=1, actors=2, cpus=1, ranks=1):
    nodes = [Resources(*node) for node in nodes]
    rollout, on_gpu = RolloutConfig(actors, cpus), any(node.gpus for node in nodes)
    return place(PlacementConfig(mode, chains), rollout, LearnerConfig(ranks), nodes, on_gpu)


def test_colocated_each_gpu_holds_one_rank_and_one_actor():
    found = placed([(64, 8)], actors=8, ranks=8)
    assert 2 * found.rank.gpus > 1 >= found.rank.gpus + found.actor.gpus


def test_separate_ranks_have_whole_gpus_and_actors_share_the_rest():
    found = placed([(64, 8)], "separate", actors=4, ranks=6)
    assert (found.rank, found.actor) == ((1, 1), (1, 0.499))


@pytest.mark.parametrize(("cpus", "chains"), [(2, 1), (5, 2), (64, 3)])
def test_as_many_chains_run_at_once_as_fit(cpus, chains):
    assert placed([(cpus, 0)], chains=3).chains == chains


@pytest.mark.parametrize(
    ("nodes", "wanted", "key"),
    [
        ([(2, 0)], {"actors": 3}, "rollout.actors"),
        ([(3, 0), (3, 0)], {"actors": 3, "cpus": 2}, "rollout.actors"),
        ([(3, 0)], {"mode": "separate", "ranks": 2}, "rollout.actors"),
        ([(64, 4)], {"ranks": 5}, "learner.ranks"),
        ([(64, 4)], {"mode": "separate", "ranks": 4}, "rollout.actors"),
        ([(1, 4), (64, 0)], {}, "rollout.actors"),
    ],
)
def test_what_ray_would_wait_on_for_ever_is_refused(nodes, wanted, key):
    with pytest.raises(InputError, match=f"^{key}"):
        placed(nodes, **wanted)
