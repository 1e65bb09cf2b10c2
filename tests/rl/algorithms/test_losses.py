import math
from types import SimpleNamespace

import pytest
import torch

from ninefold import InputError
from ninefold.rl.algorithms.losses import LossConfig, policy_loss
from ninefold.rl.algorithms.sequence_losses import sequence_loss
from ninefold.rl.models.storage.checkpoint import save_checkpoint
from ninefold.rl.models.storage.store import ModelStore
from ninefold.rl.training.learners.base import TrainedTokens
from ninefold.rl.training.learners.local import LocalBackend
from ninefold.rl.training.optim.optimizers import OptimConfig
from support import losses
from support.models import make_policy, random_weights
from support.runs import renderer


def gradient(ratio, advantage, **config):
    logprob = torch.tensor([math.log(ratio)], dtype=torch.float64, requires_grad=True)
    tokens = TrainedTokens(SimpleNamespace(logprobs=logprob), torch.zeros(1), torch.tensor([advantage]), {})
    policy_loss(LossConfig(**config))(tokens).backward()
    return logprob.grad.item()


@pytest.mark.parametrize(("ratio", "advantage", "expected"), [(1, 2, -2), (1.5, 2, -3), (0.6, -1, 0.6)])
def test_inside_the_band_the_gradient_is_ratio_times_advantage(ratio, advantage, expected):
    assert gradient(ratio, advantage, log_ratio_penalty=0) == pytest.approx(expected)


@pytest.mark.parametrize("advantage", [1.0, -1.0])
@pytest.mark.parametrize("ratio", [0.4, 2.5, 1e300])
def test_outside_the_band_only_the_penalty_is_left(ratio, advantage):
    assert gradient(ratio, advantage, log_ratio_penalty=0) == 0
    assert gradient(ratio, advantage, log_ratio_penalty=0.1) == pytest.approx(0.2 * math.log(ratio))


@pytest.mark.parametrize(
    ("ratio", "advantage", "expected"), [(1.1, 1, -1.1), (1.5, 1, 0), (1.5, -1, 1.5), (0.5, -1, 0), (0.5, 1, -0.5)]
)
def test_grpo_clips_only_the_side_that_the_advantage_favours(ratio, advantage, expected):
    assert gradient(ratio, advantage, kind="grpo") == pytest.approx(expected)


@pytest.mark.parametrize(("ratio", "advantage", "expected"), [(0.01, -1, 0.01), (2, 1, -2), (9, 1, -5), (9, -1, 5)])
def test_cispo_clips_the_weight_and_keeps_every_gradient(ratio, advantage, expected):
    assert gradient(ratio, advantage, kind="cispo") == pytest.approx(expected)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, config = tmp_path_factory.mktemp("models"), make_policy().spec.config
    for seed, name in enumerate(("policy", "reference")):
        save_checkpoint(root / name, config, random_weights(config, seed), renderer())
    return root


def new_learner(folders, micro_batch_tokens=4096):
    spec = make_policy(quantize=False, micro_batch_tokens=micro_batch_tokens).spec
    return LocalBackend(ModelStore(None)).learner(folders / "policy", spec, OptimConfig("adamw", 1e-3), 2)


@pytest.mark.parametrize("micro_batch_tokens", [16, 30, 4096])
def test_each_named_loss_has_its_hand_worked_value_under_any_split(folders, micro_batch_tokens):
    reference = folders / "reference"
    losses.check_hand_worked_values(lambda: new_learner(folders, micro_batch_tokens), LossConfig(), reference)


def ppo_by_sequence(sequence):
    ratio = (sequence.logprobs - sequence.sampling_logprobs).exp()
    sequence.metrics["length"] = len(sequence.tokens)
    return -torch.minimum(ratio * sequence.advantages, ratio.clamp(0.8, 1.2) * sequence.advantages)


def one_value(sequence):
    return -(sequence.logprobs * sequence.advantages).mean()


def weights_gradient(folders, micro_batch_tokens=16, **config):
    learner = new_learner(folders, micro_batch_tokens)
    algorithm = losses.algorithm(learner, LossConfig(**config), folders / "reference")
    batch = algorithm.build_batch(losses.group_for(learner), 0)
    learner.backward(batch.samples, algorithm.loss)
    return torch.cat([master.grad.flatten() for master in learner.masters.values()]), batch.metrics


def test_a_users_loss_sees_whole_rollouts_and_has_the_gradient_of_its_built_in_twin(folders):
    common = {"kind": "grpo", "averaging": "sequence", "kl": 0.1, "entropy": 0.1}
    own, metrics = weights_gradient(folders, **common, _target_=f"{__name__}.ppo_by_sequence")
    torch.testing.assert_close(own, weights_gradient(folders, 4096, **common)[0])
    assert metrics["length"] == 2.5


def test_at_first_gspo_is_reinforce_on_each_sequences_mean(folders):
    reinforce, _ = weights_gradient(folders, kind="gspo", _target_=f"{__name__}.one_value")
    torch.testing.assert_close(weights_gradient(folders, kind="gspo")[0], reinforce)
    assert reinforce.norm() > 0.1


def test_an_entropy_bonus_raises_the_entropy(folders):
    learner = new_learner(folders)
    group = losses.group_for(learner)
    group[1].verdict = group[0].verdict
    loss = LossConfig("grpo", entropy=1.0)
    first, second = losses.step(learner, loss, group, equal_groups="keep", epochs=2)
    assert second["entropy"] > first["entropy"]


def test_every_rollout_is_in_one_minibatch_of_each_epoch(folders):
    learner = new_learner(folders)
    first = losses.algorithm(learner, LossConfig(), epochs=3, minibatches=2).build_batch(losses.group_for(learner), 0)
    sizes = [sum(len(sample.trained) for sample in batch.samples) for batch in (first, *first.later)]
    assert [sorted(sizes[start : start + 2]) for start in range(0, len(sizes), 2)] == [[2, 3]] * 3


def detached(sequence):
    return sequence.advantages


def too_short(sequence):
    return sequence.logprobs[1:]


def unreferenced(sequence):
    return sequence.logprobs - sequence.reference_logprobs


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("detached", "has no gradient"), ("too_short", r"not the shape \(2,\)"), ("unreferenced", "test_losses.py, line")],
)
def test_a_faulty_loss_is_refused_by_its_key(name, complaint):
    with pytest.raises(InputError, match=f"rl.loss: .*{complaint}"):
        sequence_loss(LossConfig(_target_=f"{__name__}.{name}"), "rl.loss").try_out(has_reference=False)
