"""What a learner measures during its forward passes, to correct the weights by after the update."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

BINS = 512
"""Over margins from -1 to 1. Those beyond count as the nearest."""


@dataclass
class ForwardStats:
    """Router scores for load balancing, and attention logits for QK-Clip, gathered over one step."""

    balance: bool = False
    """Whether to gather `histograms`."""
    threshold: float | None = None
    """QK-Clip's. With None, no `logits` are gathered."""
    histograms: dict[int, Tensor] = field(default_factory=dict)
    """By layer, [experts, BINS]: how far each expert's biased score was above its token's cutoff."""
    logits: dict[int, Tensor] = field(default_factory=dict)
    """By layer, each head's largest attention logit, if any could have passed the threshold."""

    def add_scores(self, layer: int, biased: Tensor, top_k: int, tokens: Tensor) -> None:
        """Count a router's biased scores [nodes, experts]. `tokens` says how many tokens each node stands for."""
        margins = biased - biased.topk(top_k + 1).values[:, -1:]
        # The expert that sets the cutoff is not chosen, so 0 belongs to the bin below it.
        bins = ((margins.nan_to_num() * (BINS / 2)).ceil() + (BINS // 2 - 1)).clamp(0, BINS - 1).long().T
        counts = bins.new_zeros(len(bins), BINS).scatter_add_(1, bins, tokens.expand_as(bins))
        self.merge(ForwardStats(histograms={layer: counts.cpu()}))

    def merge(self, other: "ForwardStats") -> None:
        """Merge in the measurements of another micro-batch or rank."""
        for layer, counts in other.histograms.items():
            self.histograms[layer] = counts + self.histograms.get(layer, 0)
        for layer, largest in other.logits.items():
            self.logits[layer] = torch.maximum(largest, self.logits.get(layer, largest))
