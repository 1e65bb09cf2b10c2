"""The engine's key-value cache: one token tree for each group of sequences.

A node is computed once however many sequences pass through it: a group's prompt, earlier turns, or equal samples.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ninefold.rl.policy.attention import ancestor_mask, attention_dtype, masked_attention
from ninefold.rl.policy.hardware import padded
from ninefold.rl.policy.model import Policy


@dataclass
class _Tree:
    slot: int
    size: int = 0
    sequences: int = 0
    children: dict[tuple[int, int], int] = field(default_factory=dict)
    """(parent, token) to node."""


@dataclass
class Cursor:
    """Where one sequence has got to in its tree."""

    tree: _Tree
    index: int
    node: int = -1
    length: int = 0


@dataclass(frozen=True)
class _Block:
    trees: Tensor | slice
    queries: Tensor
    """[trees, queries], indexing the step's new nodes."""
    mask: Tensor


class TreeCache:
    """Call `extend` for each sequence, then `plan`; the cache is then the attention layout for one forward pass."""

    def __init__(self, policy: Policy) -> None:
        config = policy.spec.config
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        shape = (config.num_hidden_layers, 2, 0, config.num_key_value_heads, 0, width)
        self._device, self._dtype = policy.device, attention_dtype(policy.dtype, policy.device)
        self._store = torch.zeros(shape, dtype=self._dtype, device=self._device)
        self._trees: dict[int, _Tree] = {}
        self._cursors: dict[int, Cursor] = {}
        self._paths = np.zeros((0, 0), dtype=bool)
        """[sequences, nodes]: the nodes that each sequence passes through."""
        self._new: dict[tuple[int, int], int] = {}
        self._fields: list[tuple[int, int, int, int, int]] = []
        self._visits: list[tuple[int, int]] = []

    def rewind(self, sequence: int, group: int) -> Cursor:
        """A cursor at the root. Extending it over tokens that are already cached computes nothing."""
        tree = self._trees.setdefault(group, _Tree(len(self._trees)))
        if sequence not in self._cursors:
            tree.sequences += 1
        index = self._cursors[sequence].index if sequence in self._cursors else len(self._cursors)
        self._paths[index : index + 1] = False
        self._cursors[sequence] = Cursor(tree, index)
        return self._cursors[sequence]

    def extend(self, cursor: Cursor, tokens: Sequence[int]) -> int:
        """Walk on through `tokens`, and return the last one's place among the nodes to compute."""
        tree, node, last = cursor.tree, cursor.node, cursor.length + len(tokens) - 1
        for position, token in enumerate(tokens, cursor.length):
            child = tree.children.get((node, token))
            # The cache keeps no logits, so a last token from an earlier step is computed again.
            if child is None or (position == last and (tree.slot, child) not in self._new):
                child = tree.children[node, token] = tree.size
                tree.size += 1
                self._new[tree.slot, child] = len(self._fields)
                self._fields.append((token, position, tree.slot, child, cursor.index))
            node = child
            self._visits.append((cursor.index, node))
        cursor.node, cursor.length = node, last + 1
        return self._new[tree.slot, node]

    def plan(self) -> tuple[Tensor, Tensor]:
        """The tokens and positions of the nodes to compute."""
        tokens, positions, slots, nodes, owners = np.array(self._fields).T
        self._reserve(len(self._trees), int(nodes.max()) + 1)
        self._paths[tuple(np.array(self._visits).T)] = True
        self._new, self._fields, self._visits = {}, [], []
        self._slots, self._nodes = self._tensor(slots), self._tensor(nodes)

        counts = np.bincount(slots, minlength=len(self._trees))
        order = np.argsort(slots, kind="stable")
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order)) - (counts.cumsum() - counts)[slots[order]]
        # Trees that are reading an observation go apart from those decoding, or all would be padded to the longest.
        reading = counts[slots] > max(tree.sequences for tree in self._trees.values())
        self._blocks: list[_Block] = []
        places, offset = np.zeros(padded(len(slots)), dtype=np.int64), 0
        for members in (np.flatnonzero(~reading), np.flatnonzero(reading)):
            if len(members):
                trees, rows = self._select(slots[members])
                queries = np.full((rows.max() + 1, ranks[members].max() + 1), members[0])
                queries[rows, ranks[members]] = members
                paths = self._paths[owners[queries], : nodes[members].max() + 1]
                mask = ancestor_mask(paths, nodes[queries], self._dtype, self._device)
                self._blocks.append(_Block(trees, self._tensor(queries), mask))
                places[members] = offset + rows * queries.shape[1] + ranks[members]
                offset += queries.size
        self._places = self._tensor(places)
        filler = (0, len(places) - len(slots))
        return self._tensor(np.pad(tokens, filler)), self._tensor(np.pad(positions, filler))

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        keys, values = self._store[layer]
        keys[self._slots, :, self._nodes] = key[: len(self._slots)]
        values[self._slots, :, self._nodes] = value[: len(self._slots)]
        outputs = []
        for block in self._blocks:
            k, v = (part[:, :, : block.mask.shape[-1]][block.trees] for part in (keys, values))
            outputs.append(masked_attention(query[block.queries].transpose(1, 2), k, v, block.mask, scale))
        return torch.cat(outputs).index_select(0, self._places)

    def _select(self, slots: NDArray[np.int64]) -> tuple[Tensor | slice, NDArray[np.int64]]:
        """The trees to attend over, and each node's row among them. A slice copies nothing, so gaps are worth it."""
        used, rows = np.unique(slots, return_inverse=True)
        if 2 * len(used) > used[-1] - used[0]:
            return slice(int(used[0]), int(used[-1]) + 1), slots - used[0]
        return self._tensor(used), rows

    def _reserve(self, trees: int, nodes: int) -> None:
        layers, _, have_trees, heads, have_nodes, width = self._store.shape
        nodes = have_nodes if nodes <= have_nodes else nodes + max(64, nodes // 2)
        if (trees, nodes) != (have_trees, have_nodes):
            store = self._store.new_zeros(layers, 2, trees, heads, nodes, width)
            store[:, :, :have_trees, :, :have_nodes] = self._store
            self._store = store
        missing = (len(self._cursors) - self._paths.shape[0], nodes - self._paths.shape[1])
        if any(missing):
            self._paths = np.pad(self._paths, [(0, count) for count in missing])

    def _tensor(self, array: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._device)
