"""KDA's two gates, before their activations, which is how flash-linear-attention's fastest kernels take them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ninefold.rl.models.k3.kda import log_decay


class DeltaGates(NamedTuple):
    """How much of the state each node forgets, and how strongly it writes."""

    decay_logits: Tensor
    """[nodes, heads * head_dim]"""
    beta_logits: Tensor
    """[nodes, heads]"""
    decay_bias: Tensor
    """[heads * head_dim]"""
    log_scale: Tensor
    """[heads]"""
    bounded: bool
    """Whether the decay is K3's, whose bound allows a cheaper form of the delta rule, or Kimi Linear's."""

    def log_decay(self) -> Tensor:
        """Return the log of the decay, [nodes, heads, head_dim], in at least fp32."""
        if self.bounded:
            return log_decay(self.decay_logits, self.decay_bias, self.log_scale)
        z = self.decay_logits.to(torch.promote_types(self.decay_logits.dtype, torch.float32)) + self.decay_bias
        return -self.log_scale[:, None].exp() * nn.functional.softplus(z).unflatten(1, (len(self.log_scale), -1))

    def beta(self) -> Tensor:
        """Return the strength of each write, [nodes, heads]."""
        return self.beta_logits.sigmoid()
