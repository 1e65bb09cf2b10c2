"""A token tree as FlexAttention's block mask, built on the host from a few numbers for each node.

Nodes are in depth-first order, so node k is node q or an ancestor of it exactly if k <= q < subtree_ends[k].
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ninefold.rl.models.hardware import next_power_of_two
from ninefold.rl.models.kernels.branches import Indices

BLOCK = 128
_FEWEST_NODES = 1024
_NO_WINDOW = 1 << 30


class TreeMask(NamedTuple):
    """Which nodes attend to which, in int32 tensors.

    A block of `BLOCK` queries by `BLOCK` keys is full if every pair in it attends, and partial if some may.
    Each kind is listed by query block for the forward pass, and by key block for the backward pass, as in `BlockMask`.
    """

    subtree_ends: Tensor
    positions: Tensor
    window_ends: Tensor
    """For each node, the first position that is too far on to see it."""
    kv_num_blocks: Tensor
    kv_indices: Tensor
    full_kv_num_blocks: Tensor
    full_kv_indices: Tensor
    q_num_blocks: Tensor
    q_indices: Tensor
    full_q_num_blocks: Tensor
    full_q_indices: Tensor

    @property
    def size(self) -> int:
        """The number of nodes, with padding that neither attends nor is attended to."""
        return len(self.positions)


def tree_mask(subtree_ends: Indices, positions: Indices, window: int | None, device: torch.device) -> TreeMask:
    """Build the mask. It is padded to a power of two, since each size compiles a kernel and empty blocks are free."""
    nodes = len(subtree_ends)
    size = max(next_power_of_two(nodes), _FEWEST_NODES)
    subtree_ends = np.pad(subtree_ends, (0, size - nodes))
    positions = np.pad(positions, (0, size - nodes), mode="edge")
    window_ends = positions + min(window or _NO_WINDOW, _NO_WINDOW)
    partial, full = _classify_blocks(subtree_ends, positions, window_ends)
    parts = [subtree_ends, positions, window_ends]
    for blocks in (partial, full, partial.T, full.T):
        parts += [blocks.sum(1), np.argsort(~blocks, axis=1, kind="stable")]
    on_host = (torch.from_numpy(np.ascontiguousarray(part, dtype=np.int32)) for part in parts)
    return TreeMask(*(part.to(device, non_blocking=True) for part in on_host))


def attends(query: Tensor, key: Tensor, subtree_ends: Tensor, positions: Tensor, window_ends: Tensor) -> Tensor:
    """Whether the node `query` attends to the node `key`."""
    return (key <= query) & (query < subtree_ends[key]) & (positions[query] < window_ends[key])


def _classify_blocks(
    subtree_ends: Indices, positions: Indices, window_ends: Indices
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return which blocks are partial and which are full, each as [query blocks, key blocks].

    With a window, a partial block that has a fork among its nodes may turn out to hold no pair.
    """
    subtree_ends, positions, window_ends = (x.reshape(-1, BLOCK) for x in (subtree_ends, positions, window_ends))
    first_keys = BLOCK * np.arange(len(positions))
    first_queries = first_keys[:, None]
    some = first_keys <= first_queries
    some &= first_queries < subtree_ends.max(1)
    some &= positions.min(1)[:, None] < window_ends.max(1)
    full = first_keys < first_queries
    full &= first_queries + BLOCK <= subtree_ends.min(1)
    full &= positions.max(1)[:, None] < window_ends.min(1)
    return some & ~full, full
