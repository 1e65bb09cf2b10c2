import os

import pytest
import torch

from ninefold.core.cluster import Resources
from ninefold.core.errors import RunError
from ninefold.rl.algorithms.losses import LossConfig, policy_loss
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.training.learners.base import LearnerConfig
from ninefold.rl.training.learners.local import LocalLearner
from ninefold.rl.training.learners.sharded import LearnerGroup, ShardedLearner
from ninefold.rl.training.optim.optimizers import OptimConfig
from support.models import grouped_rows, make_lora, make_policy, random_weights

LOSS = policy_loss(LossConfig())
# Three micro-batches of different sizes: two for one rank, and one for the other.
ROWS = [*grouped_rows(), TrainingSample([31] * 60, [59], [1.0], [-3.0])]


@pytest.fixture(scope="module")
def team(ray_instance):
    team = LearnerGroup(LearnerConfig(ranks=2), ray_instance, Resources(), "cpu", 300)
    yield team
    team.shutdown()


def learners(team, family, kind, adapted=False, optim=None, **spec):
    """One process, and two ranks. 33 rows do not divide evenly between them."""
    one, two = (make_policy(family, 33, micro_batch_tokens=100, **spec) for _ in range(2))
    weights = make_lora(one.spec.config).start() if adapted else random_weights(one.spec.config)
    config = OptimConfig(kind, lr=1e-2, weight_decay=0.1, max_grad_norm=0.1, **optim or {})
    return LocalLearner(one, weights, config, 5), ShardedLearner(team, two, weights, config, 5)


def flat(learner):
    return torch.cat([learner.weights[name].flatten().double() for name in sorted(learner.weights)])


def assert_same_step(one, two, rows=ROWS):
    before = flat(one)
    assert two.step(rows, LOSS) == pytest.approx(one.step(rows, LOSS), rel=1e-6)
    assert (flat(one) - before).norm() > 0.01
    assert (flat(two) - flat(one)).abs().max() < 1e-7
    assert (two.policy.flat - one.policy.flat)[: 1 << 10].abs().max() < 1e-7


@pytest.mark.parametrize("kind", ["adamw", "muon"])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("qwen3_moe", {"recompute": True}),
        ("granitemoe", {"adapted": True}),
        ("k3_mini", {"optim": {"per_head": True, "qk_clip": 1.0, "balance": True}}),
    ],
)
def test_two_ranks_with_uneven_batches_make_one_ranks_update_under_qat(team, family, kind, options):
    one, two = learners(team, family, kind, **options)
    assert len(list(one.policy.packs(ROWS))) == 3
    assert_same_step(one, two)
    assert_same_step(one, two)
    assert_same_step(one, two, ROWS[-1:])


@pytest.mark.parametrize("family", ["qwen3_moe", "k3_mini"])
def test_the_compiled_kernels_work_under_checkpointing(team, family):
    one, two = learners(team, family, "adamw", precision="fp32", quantize=False, recompute=True)
    assert two.step(ROWS, LOSS) == pytest.approx(one.step(ROWS, LOSS), rel=1e-3)


@pytest.mark.parametrize("kind", ["adamw", "muon"])
@pytest.mark.parametrize("saver", [0, 1], ids=["one to two", "two to one"])
def test_a_checkpoint_loads_at_another_world_size(team, kind, saver, tmp_path):
    pair = learners(team, "qwen3_moe", kind)
    pair[saver].step(ROWS, LOSS)
    pair[saver].save(tmp_path)
    assert len(list(tmp_path.iterdir())) == saver + 1
    pair[1 - saver].load(tmp_path)
    assert_same_step(*pair)


def test_a_rank_lost_within_a_step_stops_the_run_with_a_message(team):
    def fatal(*arguments):
        return os._exit(1) if torch.distributed.get_rank() else LOSS(*arguments)

    _, sharded = learners(team, "llama", "adamw")
    with pytest.raises(RunError, match="a rank of the learner was lost"):
        sharded.step(ROWS, fatal)
    team.shutdown()
