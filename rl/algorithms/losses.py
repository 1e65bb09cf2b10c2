"""Per-token losses. Each takes flat tensors over some trained tokens, and the learner averages over the whole step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ninefold.core.settings import setting
from ninefold.rl.training.learners.base import Loss


@dataclass
class LossConfig:
    """The policy-gradient loss. Its ratio is a token's probability now, over that when it was sampled."""

    kind: str = setting("recipe", choices=("recipe", "grpo"))
    """`recipe` clamps the ratio on both sides and penalises its squared log. `grpo` is PPO's clipped loss, and in RL
    also divides advantages by their group's standard deviation."""
    ratio_low: float = setting(0.5, above=0, at_most=1)
    """For `recipe`: a token whose ratio is below this gets no policy gradient."""
    ratio_high: float = setting(2.0, at_least=1)
    """For `recipe`: a token whose ratio is above this gets no policy gradient."""
    log_ratio_penalty: float = setting(0.01, at_least=0)
    """For `recipe`: the weight of the squared log-ratio."""
    grpo_clip: float = setting(0.2, above=0, at_most=1)
    """For `grpo`: PPO's epsilon."""


def policy_loss(config: LossConfig) -> Loss:
    """Return the loss of RL and of on-policy distillation."""

    def recipe(logprobs: Tensor, sampling_logprobs: Tensor, advantages: Tensor) -> Tensor:
        log_ratio = logprobs - sampling_logprobs
        # Outside the band the clamp passes no gradient, whatever the advantage's sign.
        ratio = _ratio(log_ratio).clamp(config.ratio_low, config.ratio_high)
        return config.log_ratio_penalty * log_ratio.square() - ratio * advantages

    def grpo(logprobs: Tensor, sampling_logprobs: Tensor, advantages: Tensor) -> Tensor:
        ratio = _ratio(logprobs - sampling_logprobs)
        unclipped = ratio * advantages
        clipped = ratio.clamp(1 - config.grpo_clip, 1 + config.grpo_clip) * advantages
        return -torch.minimum(unclipped, clipped)

    return {"recipe": recipe, "grpo": grpo}[config.kind]


def sft_loss(logprobs: Tensor, sampling_logprobs: Tensor, advantages: Tensor) -> Tensor:
    """Cross-entropy: the loss of SFT and pretraining."""
    return -logprobs


def _ratio(log_ratio: Tensor) -> Tensor:
    # An infinite ratio would turn a masked gradient into NaN.
    return log_ratio.clamp(max=20).exp()
