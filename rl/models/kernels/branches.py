"""A token tree as a recurrent layer sees it: each node has one parent, whose state it starts from."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]
_NONE = np.zeros(0, dtype=np.int64)


class Stretches(NamedTuple):
    """Unbranched runs of nodes. A state is needed only where one ends."""

    firsts: Indices
    counts: Indices
    origins: Indices
    """The stretch that each goes on from. A negative one is a slot, as in `Branches.parents`."""
    wanted: Indices
    """The stretch that each wanted node ends."""


class Branches:
    """The parents of a forward pass's nodes, in the forms that the convolution and the recurrence take."""

    def __init__(self, parents: Indices, conv_kernel: int, device: torch.device, wanted: Indices = _NONE) -> None:
        """A parent is an earlier node, or -1 - s for the saved state in slot s. Slot 0 is empty, for a new sequence.

        `wanted` are the nodes whose states will be saved.
        """
        self.parents = parents
        self.wanted = wanted
        self.device = device
        self.taps = self._taps(conv_kernel)
        self._cut: dict[int, Stretches] = {}

    def stretches(self, longest: int) -> Stretches:
        """Cut the tree into stretches of at most `longest` nodes."""
        if longest not in self._cut:
            self._cut[longest] = self._stretches(longest)
        return self._cut[longest]

    def _stretches(self, longest: int) -> Stretches:
        nodes = np.arange(len(self.parents))
        starts = np.append((self.parents != nodes - 1) | (self.parents < 0), True)
        forks = self.parents[starts[:-1]]
        # A stretch ends wherever a state is needed: at a fork, and at a wanted node.
        starts[forks[forks >= 0] + 1] = True
        starts[self.wanted + 1] = True
        latest_start = np.maximum.accumulate(np.where(starts[:-1], nodes, 0))
        starts = (nodes - latest_start) % longest == 0
        firsts = np.flatnonzero(starts)
        stretch_of = starts.cumsum() - 1
        before = self.parents[firsts]
        origins = np.where(before < 0, before, stretch_of[before.clip(0)])
        return Stretches(firsts, np.diff(firsts, append=len(nodes)), origins, stretch_of[self.wanted])

    def _taps(self, count: int) -> Tensor:
        """Return [nodes, count]: each node and the ancestors that its convolution reads.

        -1 - r stands for row r of the saved tails, where each slot has count - 1 rows.
        """
        parents = np.where(self.parents < 0, (self.parents + 1) * (count - 1) - 1, self.parents)
        taps = [np.arange(len(parents))]
        for _ in range(count - 1):
            taps.append(np.where(taps[-1] < 0, taps[-1] - 1, parents[taps[-1].clip(0)]))
        return torch.from_numpy(np.stack(taps, 1)).to(self.device)
