"""MoonEP's plan: which rank computes which rows of a layer's experts, so that every rank computes equally many.

A row is one token with one of the experts that it chose. Of R ranks and E experts, expert e's home is e // (E / R).
A rank that computes rows of another's expert needs a copy of its weights. Ties go to the lowest index.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]


def targets(rows: int, ranks: int) -> Counts:
    """Return each rank's even share of the rows. The first ranks take what is left over."""
    return rows // ranks + (np.arange(ranks) < rows % ranks)


def homes(ranks: int, experts: int) -> NDArray[np.bool_]:
    """Return [ranks, experts]: whether the rank is the expert's home."""
    return np.arange(experts) // (experts // ranks) == np.arange(ranks)[:, None]


def balanced_shares(loads: Counts, ranks: int) -> Counts:
    """Return [ranks, experts]: how many of each expert's `loads` rows each rank computes.

    A rank that is short is filled once, by one giver. So it needs at most E / R copies.
    """
    is_home = homes(ranks, len(loads))
    shares = is_home * loads
    surplus = shares.sum(1) - targets(int(loads.sum()), ranks)
    quotas = np.zeros((ranks, ranks), dtype=np.int64)
    while surplus.max() > 0:
        giver = surplus.argmax()
        taker = surplus.argmin()
        quotas[giver, taker] = -surplus[taker]
        surplus[giver] += surplus[taker]
        surplus[taker] = 0
    for giver, owed in enumerate(quotas):
        while owed.any():
            taker = owed.argmax()
            expert = (shares[giver] * is_home[giver]).argmax()
            moved = min(owed[taker], shares[giver, expert])
            shares[giver, expert] -= moved
            shares[taker, expert] += moved
            owed[taker] -= moved
    return shares


@dataclass(frozen=True)
class ExpertPlan:
    """Where one layer's rows go, for one micro-batch of each rank. Every rank works out the same one."""

    counts: Counts
    """[ranks, experts]: the rows of each rank's own tokens."""
    shares: Counts
    """[ranks, experts]: the rows that each rank computes."""

    @staticmethod
    def of(counts: Counts, balance: bool = True) -> "ExpertPlan":
        """Without `balance`, every row goes to its expert's home."""
        loads = counts.sum(0)
        return ExpertPlan(counts, balanced_shares(loads, len(counts)) if balance else homes(*counts.shape) * loads)

    @property
    def copies(self) -> NDArray[np.bool_]:
        """[ranks, experts]: whether the rank needs a copy of the expert."""
        return (self.shares > 0) & ~homes(*self.counts.shape)

    @property
    def home_loads(self) -> Counts:
        """The rows that each rank would compute with no balancing."""
        loads: Counts = self.counts.sum(0).reshape(len(self.counts), -1).sum(1)
        return loads

    def transfers(self) -> Counts:
        """Return [sources, destinations, experts], in rows. An expert's rows are dealt out in order of their source."""
        source_ends = self.counts.cumsum(0)[:, None]
        destination_ends = self.shares.cumsum(0)[None]
        starts = np.maximum(source_ends - self.counts[:, None], destination_ends - self.shares[None])
        overlaps: Counts = (np.minimum(source_ends, destination_ends) - starts).clip(min=0)
        return overlaps
