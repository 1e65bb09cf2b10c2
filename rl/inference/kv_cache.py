"""The engine's KV cache: one token tree, in a fixed number of nodes.

A node is computed once however many sequences pass through it: a harness's prompt, a group's task, or earlier turns.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ninefold.harnesses.tokens.routes import Routes
from ninefold.rl.models.families.registry import attention_layout
from ninefold.rl.models.hardware import PRECISIONS, padded_size
from ninefold.rl.models.kernels.attention import Runs, attend
from ninefold.rl.models.policy import PolicySpec


class TreeCache:
    """A prefix cache of keys and values, with a node for each token.

    Call `extend` for each open sequence, then `plan`; the cache is then the `Tree` for one forward pass.
    """

    routes: Tensor | None = None

    def __init__(self, spec: PolicySpec, nodes: int) -> None:
        self._device = torch.device(spec.device)
        self._share = spec.share_prefixes
        self._capacity = nodes
        dtype = PRECISIONS[spec.precision]
        self._store = {
            layer: torch.empty(shape.tensors, nodes, shape.heads, shape.head_dim, dtype=dtype, device=self._device)
            for layer, shape in attention_layout(spec.config).token_shapes().items()
        }
        self._experts: Tensor | None = None
        self.clear()

    def clear(self) -> None:
        """Forget every node and sequence."""
        self._children: dict[tuple[int, int], int] = {}
        """(parent, token) to node."""
        self._free: list[int] = []
        self._ref_counts: list[int] = []
        """For each node, how many open sequences pass through it."""
        self._last_used: list[int] = []
        self._nodes_in_use = 0
        self._clock = 0
        self._paths = np.zeros((0, 0), dtype=np.int64)
        """For each sequence, the node at each position."""
        self._tips: dict[int, tuple[int, int]] = {}
        """For each open sequence, its last node and its length."""
        self._free_sequences: list[int] = []
        self._pending: dict[int, int] = {}
        """The nodes to compute, and their tokens."""
        self._new_runs: list[tuple[int, int, int]] = []
        """The pending nodes in order, as (sequence, first position, count)."""

    @property
    def room(self) -> int:
        """How many nodes are free, or needed by no open sequence."""
        return self._capacity - self._nodes_in_use

    @property
    def full(self) -> bool:
        """Whether no other sequence can be opened, however short."""
        return False

    @property
    def pending(self) -> int:
        """How many nodes the next forward pass computes."""
        return len(self._pending)

    def open(self, tokens: Sequence[int]) -> tuple[int, int]:
        """Start a sequence on as much of `tokens`, bar the last, as is cached. Returns its number and that length."""
        sequence = self._free_sequences.pop() if self._free_sequences else len(self._tips)
        self._clock += 1
        # With no sharing, each sequence has a root of its own.
        root = -1 if self._share else -1 - self._clock
        node = root
        path = []
        for token in tokens[:-1]:
            child = self._children.get((node, token))
            if child is None:
                break
            node = child
            path.append(node)
        del path[self._usable_length(sequence, path) :]
        for node in path:
            self._retain(node)
        self._write_path(sequence, 0, path)
        self._tips[sequence] = (path[-1] if path else root, len(path))
        return sequence, len(path)

    def extend(self, sequence: int, tokens: Sequence[int]) -> int:
        """Add `tokens` to a sequence, and return the node of the last. There must be room for them."""
        node, start = self._tips[sequence]
        already_pending = len(self._pending)
        path = []
        for token in tokens:
            child = self._children.get((node, token))
            if child is None:
                child = self._allocate()
                self._children[node, token] = child
            # The cache keeps no logits, so a last token from an earlier step is computed again.
            self._pending.setdefault(child, token)
            node = child
            path.append(node)
            self._retain(node)
        self._write_path(sequence, start, path)
        length = start + len(path)
        self._tips[sequence] = (node, length)
        count = len(self._pending) - already_pending
        if count:
            self._new_runs.append((sequence, length - count, count))
        return node

    def close(self, sequence: int) -> None:
        """End a sequence. Its nodes stay, for its next turn or for others, until their room is needed."""
        self._clock += 1
        _, length = self._tips.pop(sequence)
        for node in self._paths[sequence, :length].tolist():
            self._ref_counts[node] -= 1
            if not self._ref_counts[node]:
                self._nodes_in_use -= 1
            self._last_used[node] = self._clock
        self._free_sequences.append(sequence)

    def plan(self, tips: Sequence[int]) -> Tensor:
        """Lay out the pending nodes for a forward pass, and return the indices of `tips` among them."""
        sequences, firsts, counts = np.array(self._new_runs).T
        self._runs = Runs(self._paths, sequences, firsts, counts, self._device)
        positions = [position for _, first, count in self._new_runs for position in range(first, first + count)]
        padding = [0] * (padded_size(len(positions)) - len(positions))
        self.tokens = torch.tensor([*self._pending.values(), *padding], device=self._device)
        self.positions = torch.tensor(positions + padding, device=self._device)
        self._nodes = torch.tensor(list(self._pending), device=self._device)
        indices = {node: index for index, node in enumerate(self._pending)}
        self._pending = {}
        self._new_runs = []
        return torch.tensor([indices[tip] for tip in tips], device=self._device)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None = None
    ) -> Tensor:
        """Store the new nodes' keys and values, and attend over the cache."""
        keys, values = self._store[layer]
        keys.index_copy_(0, self._nodes, key[: len(self._nodes)])
        values.index_copy_(0, self._nodes, value[: len(self._nodes)])
        return attend(query, keys, values, self._runs, scale, window)

    def record_experts(self, chosen: Tensor) -> None:
        """Store the experts that the last forward pass chose. `chosen` has a row for each of its nodes."""
        if self._experts is None:
            self._experts = chosen.new_empty(self._capacity, chosen.shape[1], dtype=torch.int16)
        self._experts[self._nodes] = chosen[: len(self._nodes)].short()

    def experts(self, sequence: int, start: int) -> Routes:
        """Return the recorded experts of a sequence's tokens, from position `start` on."""
        assert self._experts is not None
        _, length = self._tips[sequence]
        return self._experts[self._paths[sequence, start:length].tolist()].cpu().numpy()

    def _usable_length(self, sequence: int, path: list[int]) -> int:
        """Return how much of a matched prefix a sequence can start from."""
        return len(path)

    def _retain(self, node: int) -> None:
        if not self._ref_counts[node]:
            self._nodes_in_use += 1
        self._ref_counts[node] += 1

    def _allocate(self) -> int:
        if len(self._ref_counts) < self._capacity:
            self._ref_counts.append(0)
            self._last_used.append(0)
            return len(self._ref_counts) - 1
        if not self._free:
            self._evict()
        return self._free.pop()

    def _evict(self) -> None:
        """Free the older half of the idle nodes. A node is never older than its children, so no orphan is left."""
        idle = {node: self._last_used[node] for node in self._children.values() if not self._ref_counts[node]}
        median = sorted(idle.values())[len(idle) // 2]
        evicted = {node for node, last_used in idle.items() if last_used <= median}
        self._children = {edge: node for edge, node in self._children.items() if node not in evicted}
        self._free = sorted(evicted, reverse=True)

    def _write_path(self, sequence: int, start: int, nodes: list[int]) -> None:
        end = start + len(nodes)
        rows, columns = self._paths.shape
        if sequence >= rows or end > columns:
            more_rows = 2 * (sequence + 1) - rows if sequence >= rows else 0
            more_columns = 2 * end - columns if end > columns else 0
            self._paths = np.pad(self._paths, [(0, more_rows), (0, more_columns)])
        self._paths[sequence, start:end] = nodes
