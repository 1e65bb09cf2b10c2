"""Choosing experts. A bias steers the choice, and has no say in the weights."""

import torch
from torch import Tensor, nn

from .configuration import K3MiniConfig


def route(logits: Tensor, bias: Tensor, count: int, chosen: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the top `count` experts, unless they are given; their weights; and every expert's biased score."""
    scores = logits.to(torch.promote_types(logits.dtype, torch.float32)).sigmoid()
    biased = (scores + bias).detach()
    chosen = biased.topk(count).indices if chosen is None else chosen
    weights = scores.gather(1, chosen)
    return chosen, weights / (weights.sum(1, keepdim=True) + 1e-20), biased


class Router(nn.Module):
    """Returns each token's experts and their weights."""

    def __init__(self, config: K3MiniConfig) -> None:
        super().__init__()
        self.count = config.num_experts_per_tok
        self.weight = nn.Parameter(torch.empty(config.num_experts, config.hidden_size))
        self.e_score_correction_bias = nn.Buffer(torch.zeros(config.num_experts))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return route(x @ self.weight.T, self.e_score_correction_bias, self.count)[:2]
