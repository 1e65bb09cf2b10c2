"""What a learner measures during its forward passes, to correct the weights by after the update."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

BINS = 512
"""Over margins from -1 to 1. Those beyond count as the nearest."""


@dataclass
class ForwardStats:
    balance: bool = False
    threshold: float | None = None
    histograms: dict[int, Tensor] = field(default_factory=dict)
    """By layer, [experts, BINS]: how far each expert's biased score was above its token's cutoff."""
    logits: dict[int, Tensor] = field(default_factory=dict)
    """By layer, each head's largest attention logit, if any could have passed the threshold."""

    def add_scores(self, layer: int, biased: Tensor, count: int, tokens: Tensor) -> None:
        """`tokens` says how many each row of `biased` stands for."""
        margins = biased - biased.topk(count + 1).values[:, -1:]
        # The expert that sets the cutoff is not chosen, so 0 belongs to the bin below it.
        bins = ((margins.nan_to_num() * (BINS / 2)).ceil() + (BINS // 2 - 1)).clamp(0, BINS - 1).long().T
        counts = bins.new_zeros(len(bins), BINS).scatter_add_(1, bins, tokens.expand_as(bins))
        self.absorb(ForwardStats(histograms={layer: counts.cpu()}))

    def absorb(self, other: "ForwardStats") -> None:
        """From another micro-batch or rank."""
        for layer, counts in other.histograms.items():
            self.histograms[layer] = counts + self.histograms.get(layer, 0)
        for layer, largest in other.logits.items():
            self.logits[layer] = torch.maximum(largest, self.logits.get(layer, largest))
