"""Attention over token trees, where sequences that start alike share the nodes of their common prefix."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from ninefold.rl.models.kernels import native
from ninefold.rl.models.kernels.batch_invariance import is_batch_invariant

_NATIVE_WIDTHS = (16, 32, 64, 128)
_MAX_GATHERED_KEYS = 1 << 16
_QUERIES_AT_ONCE = 64
# Not cuDNN's, which builds a kernel for each new shape, and here every step has one.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _RunBatch(NamedTuple):
    """Runs of like length, padded together."""

    queries: Tensor
    """[runs, q] indices."""
    keys: Tensor
    """[runs, k] indices."""
    mask: Tensor
    real: Tensor
    """Which of the flattened `queries` are not padding."""


@dataclass(frozen=True)
class Runs:
    """The queries in order, cut into runs: stretches of one sequence. Queries after the last run are padding."""

    paths: NDArray[np.int64]
    """[sequences, positions]: which key stands at each position."""
    sequences: NDArray[np.int64]
    """Each run's row of `paths`. The next two fields also have an entry for each run."""
    first_positions: NDArray[np.int64]
    counts: NDArray[np.int64]
    device: torch.device
    _batches: dict[int | None, list[_RunBatch]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @functools.cached_property
    def table(self) -> tuple[Tensor, Tensor]:
        """The runs and paths as the C++ kernel reads them."""
        columns = [self._first_queries, self.counts, self.sequences * self.paths.shape[1], self.first_positions]
        return torch.from_numpy(np.stack(columns, 1)), torch.from_numpy(self.paths)

    @functools.cached_property
    def singly(self) -> "Runs":
        """The same queries, each in a run of its own."""
        positions = spanned(self.first_positions, self.counts)
        return Runs(self.paths, self.sequences.repeat(self.counts), positions, np.ones_like(positions), self.device)

    def batches(self, window: int | None) -> list[_RunBatch]:
        """Return the runs as PyTorch's attention takes them, grouped by the power of two of their length."""
        if window not in self._batches:
            self._batches[window] = self._group(window or self.paths.shape[1])
        return self._batches[window]

    def _group(self, window: int) -> list[_RunBatch]:
        batches = []
        key_counts = np.minimum(self.first_positions, window - 1) + self.counts
        sizes = np.frexp(self.counts - 1)[1]
        for size in np.unique(sizes[self.counts > 0]):
            alike = np.flatnonzero((sizes == size) & (self.counts > 0))
            pieces = min(len(alike), len(alike) * key_counts[alike].max() // _MAX_GATHERED_KEYS + 1)
            batches += [self._batch(runs, key_counts[runs], window) for runs in np.array_split(alike, pieces)]
        return batches

    def _batch(self, runs: NDArray[np.int64], key_counts: NDArray[np.int64], window: int) -> _RunBatch:
        steps = np.arange(self.counts[runs].max())
        ends = self.first_positions[runs] + self.counts[runs]
        positions = (ends - key_counts)[:, None] + np.arange(key_counts.max())
        offsets = np.minimum(steps, self.counts[runs, None] - 1)
        queries = self._first_queries[runs, None] + offsets
        # Padding repeats the last real key, since a slot that was never written may hold NaN.
        keys = self.paths[self.sequences[runs, None], np.minimum(positions, ends[:, None] - 1)]
        query_positions = (self.first_positions[runs, None] + offsets)[:, None, :, None]
        key_positions = positions[:, None, None, :]
        mask = (key_positions <= query_positions) & (key_positions > query_positions - window)
        real = np.flatnonzero(steps == offsets)
        return _RunBatch(*(torch.from_numpy(part).to(self.device) for part in (queries, keys, mask, real)))

    @property
    def _first_queries(self) -> NDArray[np.int64]:
        return self.counts.cumsum() - self.counts


def spanned(starts: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return `counts[i]` consecutive numbers from each `starts[i]`, one span after another."""
    return np.arange(counts.sum()) + (starts - counts.cumsum() + counts).repeat(counts)


def attend(query: Tensor, key: Tensor, value: Tensor, runs: Runs, scale: float, window: int | None = None) -> Tensor:
    """Attend from each query to the keys on its path, up to itself. With a `window`, only to that many of the last.

    `query` is [queries, heads, head_dim]. `key` and `value` are [nodes, KV heads, head_dim].
    """
    if native.covers(query) and query.shape[-1] in _NATIVE_WIDTHS:
        # The kernel sums a long run in another order than a lone query, and the cache decides where runs begin.
        runs = runs.singly if is_batch_invariant() else runs
        window = window or runs.paths.shape[1]
        return _Attend.run(query.contiguous(), key.contiguous(), value.contiguous(), runs, float(scale), window)
    # Each run gathers its own copy of a shared prefix, which is far too much to keep for the backward pass.
    run = (
        functools.partial(checkpoint, _gathered_attention, use_reentrant=False)
        if query.requires_grad
        else _gathered_attention
    )
    out = torch.zeros_like(query)
    for queries, keys, mask, real in runs.batches(window):
        out.index_copy_(0, queries.flatten()[real], run(query, key, value, queries, keys, mask, scale)[real])
    return out


@torch.no_grad()
def largest_logits(query: Tensor, key: Tensor, runs: Runs, scale: float, window: int | None = None) -> Tensor:
    """Return each head's largest attention logit, over the pairs that `attend` compares."""
    group = query.shape[1] // key.shape[1]
    largest = []
    for queries, keys, mask, _ in runs.batches(window):
        against = key[keys].float().repeat_interleave(group, 2).permute(0, 2, 3, 1)
        for part, seen in zip(queries.split(_QUERIES_AT_ONCE, 1), mask.split(_QUERIES_AT_ONCE, 2), strict=True):
            logits = query[part].float().transpose(1, 2) @ against
            largest.append(logits.where(seen, -torch.inf).amax((0, 2, 3)))
    return scale * torch.stack(largest).amax(0)


def _gathered_attention(
    query: Tensor, key: Tensor, value: Tensor, queries: Tensor, keys: Tensor, mask: Tensor, scale: float
) -> Tensor:
    # On a CPU, PyTorch's bf16 attention is slower than its fp32.
    dtype = torch.promote_types(query.dtype, torch.float32) if query.is_cpu else query.dtype

    def gather(x: Tensor, index: Tensor) -> Tensor:
        return x.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2).to(dtype)

    out = _masked_attention(gather(query, queries), gather(key, keys), gather(value, keys), mask, scale)
    return out.transpose(1, 2).flatten(0, 1).to(query.dtype)


def _masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Each is [runs, heads, positions, head_dim]. The GPU kernel that takes a mask wants as many heads in each."""
    shape = query.shape
    group = query.shape[1] // key.shape[1]
    if shape[2] == 1:
        # In decoding, the heads that share a key head can stand as its queries, and the keys are read once.
        query = query.reshape(shape[0], -1, group, shape[3])
    else:
        key = key.repeat_interleave(group, 1)
        value = value.repeat_interleave(group, 1)
    with sdpa_kernel(_BACKENDS):
        return nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale).reshape(shape)


class _Attend(native.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, runs: Runs, scale: float, window: int) -> Tensor:
        ctx.save_for_backward(query, key, value, *runs.table)
        ctx.sizes = (len(runs.counts), query.shape[1], *key.shape[1:], window, scale)
        out = torch.zeros_like(query)
        native.call("attend", query, key, value, *runs.table, out, *ctx.sizes)
        return out

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None, None]:
        query, key, *rest = ctx.saved_tensors
        d_query = torch.zeros_like(query)
        by_thread = torch.zeros(torch.get_num_threads(), 2, *key.shape, dtype=torch.float32)
        outputs = (d_query, by_thread, key.numel())
        native.call("attend_backward", query, key, *rest, d_out[0].contiguous(), *outputs, *ctx.sizes)
        d_key, d_value = by_thread.sum(0)
        return d_query, d_key, d_value, None, None, None
