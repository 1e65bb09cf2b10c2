"""Quantile balancing: each expert's bias moves to where just its fair share of the tokens would choose it."""

import torch
from torch import Tensor

from ninefold.rl.models.forward_stats import BINS


def quantiles(histogram: Tensor, share: float) -> Tensor:
    """Return each expert's margin that `share` of the tokens are below. Within a bin they count as evenly spread."""
    up_to = histogram.double().cumsum(1)
    target = share * up_to[:, -1:]
    bins = torch.searchsorted(up_to, target)
    within = 1 - (up_to.gather(1, bins) - target) / histogram.gather(1, bins)
    return ((bins + within) * (2 / BINS) - 1).flatten()


def next_bias(bias: Tensor, histogram: Tensor, experts_per_token: int) -> Tensor:
    """Return a router's new bias. The margins include the old one, which keeps them near 0 and in the histogram."""
    moved = bias - quantiles(histogram, 1 - experts_per_token / len(bias)).to(bias)
    return moved - moved.mean()


def busiest(histogram: Tensor) -> float:
    """Return the busiest expert's load, as a multiple of the mean."""
    loads = histogram[:, BINS // 2 :].sum(1).double()
    return float(loads.max() / loads.mean().clamp(min=1e-9))
