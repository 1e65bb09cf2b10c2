"""Routed experts that work in a narrower space, beside shared ones at full width."""

import torch
from torch import Tensor, nn

from .configuration import K3MiniConfig
from .routing import Router
from .situ import FeedForward, situ_glu


class Experts(nn.Module):
    """The routed experts, laid out and named as transformers' fused experts are."""

    is_transposed = False
    _apply_gate = staticmethod(situ_glu)

    def __init__(self, count: int, width: int, inner: int) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * inner, width))
        self.down_proj = nn.Parameter(torch.empty(count, width, inner))

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            tokens, slots = torch.where(chosen == expert)
            result = situ_glu(x[tokens] @ self.gate_up_proj[expert].T) @ self.down_proj[expert].T
            out = out.index_add(0, tokens, (result * weights[tokens, slots, None]).to(out))
        return out


class LatentMoe(nn.Module):
    """An MoE block: routed experts between projections to and from the latent space, plus shared experts."""

    def __init__(self, config: K3MiniConfig) -> None:
        super().__init__()
        width = config.hidden_size
        latent = config.moe_latent_size
        inner = config.moe_intermediate_size
        self.gate = Router(config)
        self.to_latent = nn.Linear(width, latent, bias=False)
        self.experts = Experts(config.num_experts, latent, inner)
        self.latent_norm = nn.RMSNorm(latent, config.rms_norm_eps)
        self.from_latent = nn.Linear(latent, width, bias=False)
        # A sum of experts is one wider expert.
        self.shared_experts = FeedForward(width, config.num_shared_experts * inner)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        routed = self.experts(self.to_latent(rows), *self.gate(rows))
        result: Tensor = self.shared_experts(x) + self.from_latent(self.latent_norm(routed)).view_as(x)
        return result
