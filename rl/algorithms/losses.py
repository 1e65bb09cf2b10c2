"""Per-token losses. Each takes flat tensors over the trained tokens of a micro-batch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ninefold.core.settings import setting
from ninefold.rl.training.learners.base import Loss


@dataclass
class LossConfig:
    kind: str = setting("recipe", among=("recipe", "grpo"))
    ratio_low: float = setting(0.5, above=0, most=1)
    ratio_high: float = setting(2.0, least=1)
    log_ratio_penalty: float = setting(0.01, least=0)
    grpo_clip: float = setting(0.2, above=0, most=1)


def policy_loss(config: LossConfig) -> Loss:
    def recipe(logprobs: Tensor, sampling: Tensor, advantages: Tensor) -> Tensor:
        log_ratio = logprobs - sampling
        # Outside the band the clamp passes no gradient, whatever the advantage's sign.
        ratio = _ratio(log_ratio).clamp(config.ratio_low, config.ratio_high)
        return config.log_ratio_penalty * log_ratio.square() - ratio * advantages

    def grpo(logprobs: Tensor, sampling: Tensor, advantages: Tensor) -> Tensor:
        ratio = _ratio(logprobs - sampling)
        return -torch.minimum(ratio * advantages, ratio.clamp(1 - config.grpo_clip, 1 + config.grpo_clip) * advantages)

    return recipe if config.kind == "recipe" else grpo


def imitation_loss(logprobs: Tensor, sampling: Tensor, advantages: Tensor) -> Tensor:
    return -logprobs


def _ratio(log_ratio: Tensor) -> Tensor:
    # An infinite ratio would turn a masked gradient into NaN.
    return log_ratio.clamp(max=20).exp()
