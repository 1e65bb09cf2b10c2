"""A token tree as a recurrent layer sees it: each node has one parent, whose state it starts from."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Numbers = NDArray[np.int64]
_NONE = np.zeros(0, dtype=np.int64)


class Stretches(NamedTuple):
    """Unbranched runs of nodes. A state is needed only where one ends."""

    firsts: Numbers
    counts: Numbers
    origins: Numbers
    """The stretch that each goes on from. A negative one is a slot, as in `Branches.parents`."""
    wanted: Numbers
    """The stretch that each wanted node ends."""


class Branches:
    def __init__(self, parents: Numbers, taps: int, device: torch.device, wanted: Numbers = _NONE) -> None:
        """A parent is an earlier node, or -1 - s for the saved state in slot s. Slot 0 is empty, for a new sequence.

        `wanted` are the nodes whose states will be saved.
        """
        self.parents, self.wanted, self.device = parents, wanted, device
        self.taps = self._taps(taps)
        self._cut: dict[int, Stretches] = {}

    def stretches(self, longest: int) -> Stretches:
        if longest not in self._cut:
            self._cut[longest] = self._stretches(longest)
        return self._cut[longest]

    def _stretches(self, longest: int) -> Stretches:
        nodes = np.arange(len(self.parents))
        starts = np.append((self.parents != nodes - 1) | (self.parents < 0), True)
        forks = self.parents[starts[:-1]]
        starts[forks[forks >= 0] + 1] = starts[self.wanted + 1] = True
        starts = (nodes - np.maximum.accumulate(nodes * starts[:-1])) % longest == 0
        firsts, owners = np.flatnonzero(starts), starts.cumsum() - 1
        before = self.parents[firsts]
        origins = np.where(before < 0, before, owners[before.clip(0)])
        return Stretches(firsts, np.diff(firsts, append=len(nodes)), origins, owners[self.wanted])

    def _taps(self, count: int) -> Tensor:
        """[nodes, count]: each node and those before it. -1 - r is row r of the saved tails, of count - 1 a slot."""
        parents = np.where(self.parents < 0, (self.parents + 1) * (count - 1) - 1, self.parents)
        taps = [np.arange(len(parents))]
        for _ in range(count - 1):
            taps.append(np.where(taps[-1] < 0, taps[-1] - 1, parents[taps[-1].clip(0)]))
        return torch.from_numpy(np.stack(taps, 1)).to(self.device)
