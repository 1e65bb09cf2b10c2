"""The named losses. A per-token one runs in the learner, on any chunk of tokens; `objective.py` runs the others."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ninefold.core.settings import setting
from ninefold.rl.training.learners.base import Loss, TrainedTokens

# The columns that a sample may have.
REFERENCE = "reference_logprobs"
WEIGHTS = "weights"
"""What a token's loss is multiplied by, before the learner takes the mean over tokens."""


class Preset(NamedTuple):
    """What a named loss sets, unless the config does."""

    advantage: str
    averaging: str = "token"
    equal_groups: str = "drop"
    clip_low: float | None = None
    clip_high: float | None = None
    """With None, a bound is `grpo_clip`."""


PRESETS = {
    "recipe": Preset("centred"),
    "grpo": Preset("normalized"),
    "dr_grpo": Preset("centred", "constant"),
    "dapo": Preset("normalized", equal_groups="refill", clip_high=0.28),
    "gspo": Preset("normalized", "sequence", clip_low=3e-4, clip_high=4e-4),
    "cispo": Preset("normalized", clip_low=1.0, clip_high=4.0),
}


@dataclass
class LossConfig:
    """The policy-gradient loss. Its ratio is a token's probability now, over that when it was sampled."""

    kind: str = setting("recipe", choices=tuple(PRESETS))
    """The [named loss](algorithms.md#named-losses). It also chooses the clip, the averaging and the advantage,
    wherever those are null."""
    ratio_low: float = setting(0.5, above=0, at_most=1)
    """For `recipe`: a token whose ratio is below this gets no policy gradient."""
    ratio_high: float = setting(2.0, at_least=1)
    """For `recipe`: a token whose ratio is above this gets no policy gradient."""
    log_ratio_penalty: float = setting(0.01, at_least=0)
    """For `recipe`: the weight of the squared log-ratio."""
    grpo_clip: float = setting(0.2, above=0, at_most=1)
    """PPO's epsilon: both bounds of `grpo` and `dr_grpo`, and the lower one of `dapo`."""
    clip_low: float | None = setting(None, above=0, at_most=1)
    """For all but `recipe`: the ratio is clipped at 1 less this. With null, `kind` decides."""
    clip_high: float | None = setting(None, above=0)
    """For all but `recipe`: the ratio is clipped at 1 plus this. With null, `kind` decides."""
    averaging: str | None = setting(None, choices=("token", "sequence", "constant"))
    """The loss is the mean over all tokens, or the mean of each sequence's mean, or the sum over tokens divided by
    rollouts x `max_tokens`. With null, `kind` decides."""
    kl: float = setting(0.0, at_least=0)
    """The weight of the KL to a reference, which is the model that the stage starts from."""
    reference: bool = False
    """Whether your own loss gets the reference's log-probabilities even with `kl=0`."""
    entropy: float = setting(0.0, at_least=0)
    """The weight of an entropy bonus."""
    _target_: str | None = None
    """[Your own loss](algorithms.md#your-own-loss), as MODULE.NAME, in place of `kind`'s formula."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for `_target_`."""

    @property
    def preset(self) -> Preset:
        return PRESETS[self.kind]

    @property
    def needs_reference(self) -> bool:
        return self.kl > 0 or self.reference

    @property
    def bounds(self) -> tuple[float, float]:
        """The ratios at which the loss clips."""
        if self.kind == "recipe":
            return self.ratio_low, self.ratio_high
        low = self.clip_low or self.preset.clip_low or self.grpo_clip
        high = self.clip_high or self.preset.clip_high or self.grpo_clip
        return 1 - low, 1 + high


Term = Callable[[LossConfig, TrainedTokens], Tensor]
"""The main term of each token's loss."""


def policy_loss(config: LossConfig, term: Term | None = None) -> Loss:
    """Return the loss of RL and of on-policy distillation: the term of `config.kind`, or another, with the extras."""
    main_term = term or {"recipe": _recipe, "cispo": _cispo}.get(config.kind, _ppo)

    def loss(tokens: TrainedTokens) -> Tensor:
        losses = main_term(config, tokens)
        if config.kl:
            losses = losses + config.kl * _reference_kl(tokens)
        if config.entropy:
            distributions = tokens.predictions.distributions
            losses = losses + config.entropy * (distributions.exp() * distributions).sum(-1)
        return losses * tokens.columns[WEIGHTS] if WEIGHTS in tokens.columns else losses

    return loss


def sft_loss(tokens: TrainedTokens) -> Tensor:
    """Cross-entropy: the loss of SFT and pretraining."""
    return -tokens.logprobs


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, bounds: tuple[float, float]) -> tuple[Tensor, Tensor]:
    """Return PPO's loss, and 1 where its clip stops the gradient."""
    ratio = _ratio(log_ratio)
    unclipped = ratio * advantages
    clipped = ratio.clamp(*bounds) * advantages
    return -torch.minimum(unclipped, clipped), (clipped < unclipped).to(ratio.dtype)


def _recipe(config: LossConfig, tokens: TrainedTokens) -> Tensor:
    log_ratio = tokens.logprobs - tokens.sampling_logprobs
    # Outside the band the clamp passes no gradient, whatever the advantage's sign.
    ratio = _clamped_ratio(log_ratio, config, tokens)
    return config.log_ratio_penalty * log_ratio.square() - ratio * tokens.advantages


def _ppo(config: LossConfig, tokens: TrainedTokens) -> Tensor:
    losses, is_clipped = clipped_surrogate(tokens.logprobs - tokens.sampling_logprobs, tokens.advantages, config.bounds)
    tokens.metrics["clip_fraction"] = is_clipped
    return losses


def _cispo(config: LossConfig, tokens: TrainedTokens) -> Tensor:
    """REINFORCE with a clipped importance weight, so that every token keeps a gradient."""
    weight = _clamped_ratio(tokens.logprobs.detach() - tokens.sampling_logprobs, config, tokens)
    return -weight * tokens.advantages * tokens.logprobs


def _reference_kl(tokens: TrainedTokens) -> Tensor:
    """The k3 estimate of KL(policy || reference). Only with the ratio is its gradient that of this KL."""
    log_ratio = tokens.columns[REFERENCE] - tokens.logprobs
    estimate = _ratio(log_ratio) - log_ratio - 1
    tokens.metrics["reference_kl"] = estimate
    return estimate * _ratio(tokens.logprobs - tokens.sampling_logprobs)


def _clamped_ratio(log_ratio: Tensor, config: LossConfig, tokens: TrainedTokens) -> Tensor:
    ratio = _ratio(log_ratio)
    clamped = ratio.clamp(*config.bounds)
    tokens.metrics["clip_fraction"] = (clamped != ratio).to(ratio.dtype)
    return clamped


def _ratio(log_ratio: Tensor) -> Tensor:
    # An infinite ratio would turn a masked gradient into NaN.
    return log_ratio.clamp(max=20).exp()
