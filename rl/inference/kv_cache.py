"""The engine's key-value cache: one token tree, in a fixed number of nodes.

A node is computed once however many sequences pass through it: a harness's prompt, a group's task, or earlier turns.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ninefold.rl.models.forward.decoder import head_width
from ninefold.rl.models.hardware import PRECISIONS, padded
from ninefold.rl.models.kernels.attention import Runs, attend
from ninefold.rl.models.policy import PolicySpec


def capacity(spec: PolicySpec, megabytes: float) -> int:
    """How many tokens' keys and values fit."""
    config = spec.config
    values = 2 * config.num_hidden_layers * config.num_key_value_heads * head_width(config)
    return int(megabytes * 2**20 // (values * PRECISIONS[spec.precision].itemsize))


class TreeCache:
    """Call `extend` for each open sequence, then `plan`; the cache is then the tree for one forward pass."""

    routes: Tensor | None = None

    def __init__(self, spec: PolicySpec, nodes: int) -> None:
        config, self._device, self._share = spec.config, torch.device(spec.device), spec.share_prefixes
        self._store = {
            layer: torch.empty(parts, nodes, *rest, dtype=PRECISIONS[spec.precision], device=self._device)
            for layer, (parts, *rest) in self._shapes(config).items()
        }
        self._capacity = nodes
        self._experts: Tensor | None = None
        self.clear()

    @staticmethod
    def _shapes(config: Any) -> dict[int, tuple[int, ...]]:
        """What each layer keeps of a node."""
        return dict.fromkeys(range(config.num_hidden_layers), (2, config.num_key_value_heads, head_width(config)))

    def clear(self) -> None:
        self._children: dict[tuple[int, int], int] = {}
        """(parent, token) to node."""
        self._free: list[int] = []
        self._holders: list[int] = []
        """For each node, how many open sequences pass through it."""
        self._last_held: list[int] = []
        self._held = self._clock = 0
        self._paths = np.zeros((0, 0), dtype=np.int64)
        self._tips: dict[int, tuple[int, int]] = {}
        """For each open sequence, its last node and its length."""
        self._spare_sequences: list[int] = []
        self._pending: dict[int, int] = {}
        """The nodes to compute, and their tokens."""
        self._new_runs: list[tuple[int, int, int]] = []

    @property
    def room(self) -> int:
        """Nodes that are free, or that no open sequence needs."""
        return self._capacity - self._held

    @property
    def full(self) -> bool:
        """Whether no other sequence can be opened, however short."""
        return False

    @property
    def pending(self) -> int:
        return len(self._pending)

    def open(self, tokens: Sequence[int]) -> tuple[int, int]:
        """Start a sequence on as much of `tokens`, bar the last, as is cached. Returns its number and that length."""
        sequence = self._spare_sequences.pop() if self._spare_sequences else len(self._tips)
        self._clock += 1
        root = node = -1 if self._share else -1 - self._clock
        path = []
        for token in tokens[:-1]:
            if (child := self._children.get((node, token))) is None:
                break
            path.append(node := child)
        del path[self._usable(sequence, path) :]
        for node in path:
            self._hold(node)
        self._write(sequence, 0, path)
        self._tips[sequence] = path[-1] if path else root, len(path)
        return sequence, len(path)

    def extend(self, sequence: int, tokens: Sequence[int]) -> int:
        """Walk on through `tokens`, for which there must be room, and return the node of the last."""
        (node, start), path, known = self._tips[sequence], [], len(self._pending)
        for token in tokens:
            child = self._children.get((node, token))
            if child is None:
                child = self._allocate()
                self._children[node, token] = child
            # The cache keeps no logits, so a last token from an earlier step is computed again.
            self._pending.setdefault(child, token)
            path.append(node := child)
            self._hold(node)
        self._write(sequence, start, path)
        self._tips[sequence] = node, start + len(path)
        if count := len(self._pending) - known:
            self._new_runs.append((sequence, start + len(path) - count, count))
        return node

    def close(self, sequence: int) -> None:
        """Its nodes stay, for its next turn or for others, until their room is needed."""
        self._clock += 1
        for node in self._paths[sequence, : self._tips.pop(sequence)[1]].tolist():
            self._holders[node] -= 1
            self._held -= not self._holders[node]
            self._last_held[node] = self._clock
        self._spare_sequences.append(sequence)

    def plan(self, tips: Sequence[int]) -> Tensor:
        """Lay out the pending nodes, and return the places of `tips` among them."""
        sequences, firsts, counts = np.array(self._new_runs).T
        self._runs = Runs(self._paths, sequences, firsts, counts, self._device)
        positions = [position for _, first, count in self._new_runs for position in range(first, first + count)]
        filler = [0] * (padded(len(positions)) - len(positions))
        self.tokens = torch.tensor([*self._pending.values(), *filler], device=self._device)
        self.positions = torch.tensor(positions + filler, device=self._device)
        self._nodes = torch.tensor(list(self._pending), device=self._device)
        places = {node: place for place, node in enumerate(self._pending)}
        self._pending, self._new_runs = {}, []
        return torch.tensor([places[tip] for tip in tips], device=self._device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        keys, values = self._store[layer]
        keys.index_copy_(0, self._nodes, key[: len(self._nodes)])
        values.index_copy_(0, self._nodes, value[: len(self._nodes)])
        return attend(query, keys, values, self._runs, scale)

    def record_experts(self, chosen: Tensor) -> None:
        """`chosen` has a row for each node of the last plan."""
        if self._experts is None:
            self._experts = chosen.new_empty(self._capacity, chosen.shape[1], dtype=torch.int16)
        self._experts[self._nodes] = chosen[: len(self._nodes)].short()

    def experts(self, sequence: int, start: int) -> list[list[int]]:
        assert self._experts is not None
        return self._experts[self._paths[sequence, start : self._tips[sequence][1]].tolist()].tolist()

    def _usable(self, sequence: int, path: list[int]) -> int:
        """How much of a matched prefix a sequence can start from."""
        return len(path)

    def _hold(self, node: int) -> None:
        self._held += not self._holders[node]
        self._holders[node] += 1

    def _allocate(self) -> int:
        if len(self._holders) < self._capacity:
            self._holders.append(0)
            self._last_held.append(0)
            return len(self._holders) - 1
        if not self._free:
            self._evict()
        return self._free.pop()

    def _evict(self) -> None:
        """Free the older half of the idle nodes. A node is never older than its children, so no orphan is left."""
        ages = {node: self._last_held[node] for node in self._children.values() if not self._holders[node]}
        middle = sorted(ages.values())[len(ages) // 2]
        doomed = {node for node, age in ages.items() if age <= middle}
        self._children = {edge: node for edge, node in self._children.items() if node not in doomed}
        self._free = sorted(doomed, reverse=True)

    def _write(self, sequence: int, start: int, nodes: list[int]) -> None:
        needs = (sequence + 1, start + len(nodes))
        if needs[0] > self._paths.shape[0] or needs[1] > self._paths.shape[1]:
            growth = [
                (0, 2 * need - have if need > have else 0) for need, have in zip(needs, self._paths.shape, strict=True)
            ]
            self._paths = np.pad(self._paths, growth)
        self._paths[sequence, start : needs[1]] = nodes
