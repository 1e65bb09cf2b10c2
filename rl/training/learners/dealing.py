"""Dealing a step's micro-batches to the ranks, by cost.

Ranks gather each layer together, so a round, in which each runs one micro-batch, takes as long as its costliest.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ninefold.rl.models.packing import TrainingSample, pack
from ninefold.rl.models.policy import PolicySpec


class Pack(NamedTuple):
    """The samples of one micro-batch, as indices, and its `MicroBatch.cost`."""

    cost: float
    indices: list[int]


def deal(samples: Sequence[TrainingSample], spec: PolicySpec, ranks: int, *, replay: bool = False) -> list[Pack]:
    """Pack samples, and return the packs in the order that they are dealt in: pack `i` goes to rank `i % ranks`.

    Packs of like cost share a round. Where the last round would leave ranks idle, packs are halved if that is quicker.
    """

    def packs_of(indices: Sequence[int], max_tokens: int) -> list[Pack]:
        chosen = [samples[index] for index in indices]
        batches = pack(chosen, max_tokens, spec.share_prefixes, replay, torch.device("cpu"), spec.max_context)
        return [Pack(batch.cost, [indices[index] for index in batch.indices]) for batch in batches]

    packs = sorted(packs_of(range(len(samples)), spec.micro_batch_tokens), reverse=True)
    best = packs
    for _ in range(-len(packs) % ranks):
        costliest = next((each for each in packs if len(each.indices) > 1), None)
        if costliest is None:
            break
        middle = len(costliest.indices) // 2
        halves = packs_of(costliest.indices[:middle], sys.maxsize) + packs_of(costliest.indices[middle:], sys.maxsize)
        packs = sorted([each for each in packs if each is not costliest] + halves, reverse=True)
        if lockstep_cost(packs, ranks) < lockstep_cost(best, ranks):
            best = packs
    return best


def lockstep_cost(packs: Sequence[Pack], ranks: int) -> float:
    """Return the sum, over the rounds, of each one's costliest pack."""
    return sum(max(each.cost for each in packs[start : start + ranks]) for start in range(0, len(packs), ranks))
