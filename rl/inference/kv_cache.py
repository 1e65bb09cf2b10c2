"""The engine's KV cache: one token tree, in a fixed number of nodes.

A node is computed once however many sequences pass through it: a harness's prompt, a group's task, or earlier turns.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ninefold.harnesses.tokens.picture_tokens import PictureSpan, has_pictures, picture_spans
from ninefold.harnesses.tokens.routes import Routes
from ninefold.rl.inference.device_memory import InputBuffers, PathTable, upload
from ninefold.rl.models.families.registry import attention_layout
from ninefold.rl.models.hardware import PRECISIONS, next_power_of_two, padded_size
from ninefold.rl.models.kernels.attention import Runs, attend, spanned
from ninefold.rl.models.kernels.cache_attention import attend_in_cache, cut_into_tiles
from ninefold.rl.models.kernels.gpu import ops
from ninefold.rl.models.policy import PolicySpec

_BUCKET_STEP = 128
"""Decoding batches are padded to a power of two up to this size, and to a multiple of it beyond."""
_SMALLEST_PREFILL_BUCKET = 64
_LARGEST_PREFILL_BUCKET = 1024
"""A larger pass keeps a GPU busy for about as long as the host takes to launch it, so it needs no graph."""
_TILE_QUERIES = 64
_STATIC_TILE_QUERIES = 16
"""A static pass launches programs for tiles that may be empty, and shorter tiles have fewer."""


class PassShape(NamedTuple):
    """The sizes of a forward pass."""

    rows: int
    """Its nodes and their padding."""
    longest_tile: int
    """The most queries in a tile of a GPU's attention kernel. It is 1 in decoding."""
    static: bool
    """Whether all passes of this shape run the same kernels on the same addresses, as a CUDA graph needs."""


class ForwardPlan(NamedTuple):
    """What the engine needs to know of a forward pass that the cache has laid out."""

    nodes: list[int]
    """The nodes that it computes, in order. Any further rows are padding."""
    at: Tensor
    """The rows whose last hidden states are wanted."""
    tips: list[int]
    """Each tip's index in `at`. Sequences with equal tokens end in one node."""
    shape: PassShape


class TreeCache:
    """A prefix cache of keys and values, with a node for each token. It takes its memory at the first `plan`.

    Call `extend` for some open sequences, then `plan`; the cache is then the `Tree` for one forward pass.
    """

    routes: Tensor | None = None
    pictures: Sequence[PictureSpan] = ()

    def __init__(self, spec: PolicySpec, nodes: int) -> None:
        self._device = torch.device(spec.device)
        self._dtype = PRECISIONS[spec.precision]
        self._gpu_path = self._device.type != "cpu" and ops.covers(torch.empty(0, dtype=self._dtype, device="meta"))
        self._share = spec.share_prefixes
        self._capacity = nodes
        self._largest_prefill_bucket = min(_LARGEST_PREFILL_BUCKET, spec.micro_batch_tokens)
        self._token_shapes = attention_layout(spec.config).token_shapes()
        self.release()

    def release(self) -> None:
        """Forget everything, and drop every tensor."""
        self.clear()
        self._has_memory = False
        self._store: dict[int, tuple[Tensor, ...]] = {}
        """Each layer's keys and values, or its latents."""
        self._experts: Routes | None = None
        self._inputs = InputBuffers(self._device)
        self._path_table: PathTable | None = None
        self.tokens = self.positions = self._nodes = self._tiles = torch.empty(0)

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
        self._unsent: dict[int, tuple[int, int]] = {}
        """For each open sequence, the span of its path that was written since the last forward pass."""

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

    @property
    def path_table_shape(self) -> tuple[int, ...]:
        """It changes when a GPU's path table moves. Until `release`, no other input of a static pass does."""
        return () if self._path_table is None else tuple(self._path_table.nodes.shape)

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
        self._unsent.pop(sequence, None)
        for node in self._paths[sequence, :length].tolist():
            self._ref_counts[node] -= 1
            if not self._ref_counts[node]:
                self._nodes_in_use -= 1
            self._last_used[node] = self._clock
        self._free_sequences.append(sequence)

    def plan(self, tips: Sequence[int]) -> ForwardPlan:
        """Lay out the pending nodes for a forward pass, which is to return the hidden states of the nodes `tips`."""
        if not self._has_memory:
            self._take_memory()
        shape = self._shape()
        nodes = list(self._pending)
        runs = np.array(self._new_runs)
        sequences, firsts, counts = runs.T
        inputs = np.zeros((3, shape.rows), dtype=np.int64)
        tokens = list(self._pending.values())
        inputs[:, : len(nodes)] = tokens, spanned(firsts, counts), nodes
        self.pictures = ()
        if has_pictures(tokens):
            self.pictures = list(picture_spans(tokens))
            inputs[0] = inputs[0].clip(min=0)
        # Padding writes to a spare node.
        inputs[2, len(nodes) :] = self._capacity

        indices = {node: index for index, node in enumerate(nodes)}
        tip_indices = [indices[tip] for tip in tips]
        # Kernels are not made for no rows, so a chunk with no tips asks for its first.
        at = np.arange(shape.rows) if shape.static else np.array(sorted(set(tip_indices)) or [0])
        if self._path_table is None:
            self._runs = Runs(self._paths, sequences, firsts, counts, self._device)
            sent = upload(inputs, self._device)
            sent_at = upload(at, self._device)
        else:
            self._path_table.update(self._paths, self._unsent)
            self._tiles, sent, sent_at = self._inputs.send([self._tile(runs, shape), inputs, at], static=shape.static)
            self._longest_tile = shape.longest_tile
        self.tokens, self.positions, self._nodes = sent.unbind()
        self._pending = {}
        self._new_runs = []
        self._unsent = {}
        return ForwardPlan(nodes, sent_at, at.searchsorted(tip_indices).tolist(), shape)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None = None
    ) -> Tensor:
        """Store the new nodes' keys and values, and attend over the cache."""
        keys, values = self._store[layer]
        keys.index_copy_(0, self._nodes, key)
        values.index_copy_(0, self._nodes, value)
        return self._attend_stored(query, keys, values, scale, window)

    def record_experts(self, nodes: Sequence[int], chosen: Routes) -> None:
        """Store the experts that a forward pass chose for its nodes. They stay on the host."""
        if self._experts is None:
            self._experts = np.empty((self._capacity, chosen.shape[1]), dtype=np.int16)
        self._experts[nodes] = chosen[: len(nodes)]

    def experts(self, sequence: int, start: int) -> Routes:
        """Return the recorded experts of a sequence's tokens, from position `start` on."""
        assert self._experts is not None
        _, length = self._tips[sequence]
        return self._experts[self._paths[sequence, start:length]]

    def _take_memory(self) -> None:
        for layer, shape in self._token_shapes.items():
            sizes = (shape.tensors, self._capacity + 1, shape.heads, shape.head_dim)
            self._store[layer] = torch.empty(sizes, dtype=self._dtype, device=self._device).unbind()
        if self._gpu_path:
            self._path_table = PathTable(self._device)
        self._has_memory = True

    def _shape(self) -> PassShape:
        """Choose the next pass's shape. On a GPU, decoding and short prefill are padded to one of a few."""
        count = len(self._pending)
        if self._gpu_path and len(self._new_runs) == count:
            rows = next_power_of_two(count) if count <= _BUCKET_STEP else count + -count % _BUCKET_STEP
            return PassShape(rows, 1, static=True)
        rows = max(next_power_of_two(count), _SMALLEST_PREFILL_BUCKET)
        if self._gpu_path and rows <= self._largest_prefill_bucket:
            return PassShape(rows, _STATIC_TILE_QUERIES, static=True)
        return PassShape(padded_size(count), _TILE_QUERIES, static=False)

    def _tile(self, runs: NDArray[np.int64], shape: PassShape) -> NDArray[np.int64]:
        """Return the attention kernel's tiles. A static pass has as many as it has rows, and some may be empty."""
        # Padding attends to the first token of a sequence, which has surely been written.
        padding = np.tile([runs[0, 0], 0, 1], (shape.rows - len(self._pending), 1))
        tiles = cut_into_tiles(np.concatenate([runs, padding]), shape.longest_tile)
        return np.pad(tiles, [(0, shape.rows - len(tiles)), (0, 0)]) if shape.static else tiles

    def _attend_stored(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        if self._path_table is None:
            return attend(query, keys, values, self._runs, scale, window)
        paths = self._path_table.nodes
        return attend_in_cache(query, keys, values, paths, self._tiles, self._longest_tile, scale, window)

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
        first_unsent, _ = self._unsent.get(sequence, (start, end))
        self._unsent[sequence] = (first_unsent, end)
