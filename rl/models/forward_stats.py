"""What a learner measures during its forward passes, to correct the weights by after the update."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

BINS = 512
"""Over margins from -1 to 1. Those beyond count as the nearest."""


@dataclass
class ForwardStats:
    """Router scores for load balancing, and attention logits for QK-Clip, gathered over one step.

    They stay on the device until `move_to_host` or `merge`, so that no layer waits for it.
    """

    balance: bool = False
    """Whether to gather `histograms`."""
    threshold: float | None = None
    """QK-Clip's. With None, no `logits` are gathered."""
    histograms: dict[int, Tensor] = field(default_factory=dict)
    """By layer, [experts, BINS]: how far each expert's biased score was above its token's cutoff."""
    logits: dict[int, Tensor] = field(default_factory=dict)
    """By layer, each head's largest attention logit. A CPU leaves out layers where none could pass the threshold."""

    def add_scores(self, layer: int, biased: Tensor, top_k: int, tokens: Tensor) -> None:
        """Count a router's biased scores [nodes, experts]. `tokens` says how many tokens each node stands for."""
        margins = biased - biased.topk(top_k + 1).values[:, -1:]
        # The expert that sets the cutoff is not chosen, so 0 belongs to the bin below it.
        bins = ((margins.nan_to_num() * (BINS / 2)).ceil() + (BINS // 2 - 1)).clamp(0, BINS - 1).long().T
        counts = bins.new_zeros(len(bins), BINS).scatter_add_(1, bins, tokens.expand_as(bins))
        self.histograms[layer] = counts + self.histograms.get(layer, 0)

    def add_logits(self, layer: int, largest: Tensor) -> None:
        """Take note of each head's largest attention logit."""
        self.logits[layer] = torch.maximum(largest, self.logits.get(layer, largest))

    def move_to_host(self) -> None:
        """Copy the measurements from the device."""
        self.histograms = {layer: counts.cpu() for layer, counts in self.histograms.items()}
        self.logits = {layer: largest.cpu() for layer, largest in self.logits.items()}

    def merge(self, other: "ForwardStats") -> None:
        """Merge in the measurements of another rank, on the host."""
        self.move_to_host()
        for layer, counts in other.histograms.items():
            self.histograms[layer] = counts.cpu() + self.histograms.get(layer, 0)
        for layer, largest in other.logits.items():
            self.add_logits(layer, largest.cpu())
