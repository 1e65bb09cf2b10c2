"""Losses that see a whole sequence: GSPO, and a user's own.

A sequence may span micro-batches and ranks, so these run in the driver, on log-probabilities from a pass with no
gradient. The learner is then given each token's slope, which makes the same gradient under any split.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ninefold.core.errors import InputError
from ninefold.core.user_code.calls import call_user
from ninefold.core.user_code.targets import Target, user_code_errors
from ninefold.rl.algorithms.losses import LossConfig, clipped_surrogate
from ninefold.rl.training.learners.base import TrainedTokens

VALUES = "losses"
SLOPES = "slopes"


@dataclass(frozen=True)
class ScoredSequence:
    """All the tokens that one rollout sampled, over every turn, as a loss gets them. Each tensor has a row for each."""

    tokens: Tensor
    """Their ids."""
    logprobs: Tensor
    """Under the present weights. The gradient flows through these alone."""
    old_logprobs: Tensor
    """Under the learner's weights before this step's first update."""
    sampling_logprobs: Tensor
    """As the engine sampled them."""
    advantages: Tensor
    entropies: Tensor
    reference_logprobs: Tensor | None = None
    """None unless the loss has a `kl` above 0, or `reference=true`."""
    metrics: dict[str, Tensor | float] = field(default_factory=dict)
    """Values that are put here are logged, as their means over the step's sequences."""


SequenceLoss = Callable[[ScoredSequence], Tensor]
"""Gives a loss for each token, or one that every token gets."""


def sequence_loss(config: LossConfig, key: str) -> SequenceLoss | None:
    """Return the loss that the config at `key` names, or None if it is a per-token one."""
    if config._target_:
        return UserLoss(Target(key, {**config.arguments, "_target_": config._target_}, called=True))
    if config.kind != "gspo":
        return None

    def gspo(sequence: ScoredSequence) -> Tensor:
        # The engine's rounding alone would take a ratio to its own log-probabilities out of so narrow a band.
        log_ratio = (sequence.logprobs - sequence.old_logprobs).mean()
        per_token = log_ratio.detach() + sequence.logprobs - sequence.logprobs.detach()
        losses, sequence.metrics["clip_fraction"] = clipped_surrogate(per_token, sequence.advantages, config.bounds)
        return losses

    return gspo


@dataclass(frozen=True)
class UserLoss:
    """A user's loss, whose errors and result are checked."""

    target: Target

    def __call__(self, sequence: ScoredSequence) -> Tensor:
        with user_code_errors(self.target.key):
            losses = call_user("the loss", lambda: self.target.value(sequence))
        if not isinstance(losses, Tensor) or losses.shape not in ((), sequence.logprobs.shape):
            found = f"the shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
            raise InputError(f"{self.target.key}: must return a tensor with a loss for each token, or one; not {found}")
        return losses

    def try_out(self, has_reference: bool) -> None:
        """Raise InputError unless the loss has a gradient on a made-up sequence."""
        old = torch.tensor([-0.5, -1.0, -2.0])
        reference = old if has_reference else None
        sequence = ScoredSequence(torch.arange(3), old.clone().requires_grad_(), old, old, -old, -old, reference)
        if not self(sequence).requires_grad:
            raise InputError(f"{self.target.key}: its result has no gradient, so compute it from `logprobs`")


def values_and_slopes(loss: SequenceLoss, sequence: ScoredSequence) -> tuple[Tensor, Tensor]:
    """Return each token's loss, and the derivative of their sum by each token's log-probability."""
    losses = loss(sequence).expand_as(sequence.logprobs)
    if not losses.requires_grad:
        return losses, torch.zeros_like(losses)
    (slopes,) = torch.autograd.grad(losses.sum(), sequence.logprobs)
    return losses.detach(), slopes


def linearized(config: LossConfig, tokens: TrainedTokens) -> Tensor:
    """The per-token term that has a sequence loss's value and gradient."""
    return tokens.columns[VALUES] + tokens.columns[SLOPES] * (tokens.logprobs - tokens.logprobs.detach())
