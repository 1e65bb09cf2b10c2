import math

import pytest
import torch

from ninefold.rl.algorithms.losses import LossConfig, policy_loss


def gradient(ratio, advantage, **config):
    logprob = torch.tensor([math.log(ratio)], dtype=torch.float64, requires_grad=True)
    policy_loss(LossConfig(**config))(logprob, torch.zeros(1), torch.tensor([advantage])).backward()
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
