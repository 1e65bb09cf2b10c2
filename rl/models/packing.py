"""Samples packed into a token tree, so that a forward pass computes each shared prefix once."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from ninefold.harnesses.tokens.picture_tokens import PictureSpan, picture_spans
from ninefold.harnesses.tokens.routes import Routes, as_routes, equal_with_routes
from ninefold.rl.models.forward_stats import ForwardStats
from ninefold.rl.models.hardware import next_power_of_two, padded_size
from ninefold.rl.models.kernels.attention import Runs, attend, largest_logits
from ninefold.rl.models.kernels.block_mask import TreeMask, tree_mask
from ninefold.rl.models.kernels.branches import Branches, Indices
from ninefold.rl.models.kernels.convolution import convolve
from ninefold.rl.models.kernels.delta_gates import DeltaGates
from ninefold.rl.models.kernels.flex import flex_attend
from ninefold.rl.models.kernels.gpu import ops
from ninefold.rl.models.kernels.recurrence import recur

_PAIRS_PER_NODE = 8192
"""How many attended pairs cost as much as one node's matmuls. In FLOPs it is 7,000 for Qwen3-30B-A3B and 12,000 for
Qwen3-4B."""


@dataclass(frozen=True)
class TrainingSample:
    """One unbroken token sequence, and which of its tokens are trained."""

    tokens: Sequence[int]
    trained: Sequence[int]
    """Positions in `tokens`, ascending. The next two fields have an entry for each."""
    advantages: Sequence[float] = ()
    sampling_logprobs: Sequence[float] = ()
    routes: Routes = field(default_factory=as_routes)
    """For each token, the experts that the engine chose in every layer."""
    versions: Sequence[int] = ()
    """For each trained token, the version of the weights that sampled it. With none, it is the learner's own."""
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Whatever else the loss needs, by name, with a row for each trained token. All of a step's samples have each."""

    __eq__ = equal_with_routes

    @property
    def inputs(self) -> Sequence[int]:
        """The tokens that the model reads. Nothing is predicted from the last trained token or from what follows."""
        return self.tokens[: self.trained[-1]]


class MicroBatch:
    """The samples of one forward pass, as a `HybridTree`. Each adds the nodes that the one before it lacks.

    So nodes are in depth-first order. Tensors are built when first read: a driver that only deals builds none.
    """

    stats: ForwardStats | None = None
    """Where the forward pass records its measurements, if the learner wants any."""
    _branches: Branches | None = None

    def __init__(
        self,
        samples: Sequence[TrainingSample],
        indices: list[int],
        shared: list[int],
        replay: bool,
        device: torch.device,
        pad: bool,
    ) -> None:
        """`indices` are indices in `samples`. Each has its first `shared` tokens in common with the one before."""
        self.indices = indices
        self.samples = [samples[index] for index in indices]
        self._replay = replay
        self._device = device
        self._spans = [slice(start, sample.trained[-1]) for sample, start in zip(self.samples, shared, strict=True)]
        """For each sample, the positions at which it adds nodes."""
        self.nodes = sum(span.stop - span.start for span in self._spans)
        """How many there are, before padding."""
        self._size = padded_size(self.nodes) if pad else self.nodes
        self._masks: dict[int | None, TreeMask] = {}

    @property
    def cost(self) -> float:
        """An estimate of the work, in nodes: each node's matmuls, plus attention over the pairs that it compares."""
        pairs = sum((span.stop - span.start) * (span.start + span.stop + 1) // 2 for span in self._spans)
        return self.nodes + pairs / _PAIRS_PER_NODE

    @functools.cached_property
    def tokens(self) -> Tensor:
        return self._on_device(self._padded(self._ids.clip(min=0)))

    @functools.cached_property
    def pictures(self) -> list[PictureSpan]:
        return list(picture_spans(list(self._node_tokens()))) if self._ids.min() < 0 else []

    @functools.cached_property
    def positions(self) -> Tensor:
        return self._on_device(self._padded(self._positions()))

    @functools.cached_property
    def routes(self) -> Tensor | None:
        if not self._replay or not any(len(sample.routes) for sample in self.samples):
            return None
        parts = [sample.routes[span] for sample, span in zip(self.samples, self._spans, strict=True)]
        parts.append(parts[0][:1].repeat(self._size - self.nodes, 0))
        return self._on_device(np.concatenate(parts)).long()

    @functools.cached_property
    def targets(self) -> Tensor:
        """The trained tokens of all samples, in order."""
        return self._on_device(np.concatenate([np.take(sample.tokens, sample.trained) for sample in self.samples]))

    @functools.cached_property
    def predictors(self) -> Tensor:
        """For each target, the node that predicts it."""
        parts = [path[np.array(sample.trained) - 1] for path, sample in zip(self._paths(), self.samples, strict=True)]
        return self._on_device(np.concatenate(parts))

    def mask(self, window: int | None) -> TreeMask:
        """Return the tree as a GPU's attention takes it. Layers with the same window share one."""
        if window not in self._masks:
            self._masks[window] = tree_mask(self._subtree_ends(), self._positions(), window, self._device)
        return self._masks[window]

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None = None
    ) -> Tensor:
        if ops.covers(query):
            measure = bool(self.stats and self.stats.threshold)
            out, largest = flex_attend(query, key, value, self.mask(window), scale, measure)
            if self.stats and largest is not None:
                self.stats.add_logits(layer, largest)
            return out
        if self.stats and self.stats.threshold:
            # The norms bound the logits, and nearly always show that there is no need to compute them.
            query_norm, key_norm = (x.detach().float().norm(dim=-1).max() for x in (query, key))
            if scale * query_norm * key_norm > self.stats.threshold:
                self.stats.add_logits(layer, largest_logits(query, key, self._runs, scale, window))
        return attend(query, key, value, self._runs, scale, window)

    def attend_latent(
        self, layer: int, query: Tensor, latent: Tensor, shared_key: Tensor, expand: Tensor, scale: float
    ) -> Tensor:
        key_size = query.shape[-1] - shared_key.shape[-1]
        expanded = (latent @ expand.flatten(0, 1).T).unflatten(1, expand.shape[:2])
        key, value = expanded.split([key_size, expanded.shape[-1] - key_size], -1)
        if key.shape == query.shape == value.shape:
            return self.attend(layer, query, key, value, scale)
        key = torch.cat([key, shared_key[:, None].expand(-1, len(expand), -1)], -1)
        # The kernels take one size for all three, and the fast ones only powers of two.
        value_size = value.shape[-1]
        widest = next_power_of_two(max(value_size, key.shape[-1]))
        query, key, value = (nn.functional.pad(x, (0, widest - x.shape[-1])) for x in (query, key, value))
        return self.attend(layer, query, key, value, scale)[..., :value_size]

    def convolve(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        kernel_size = weight.shape[-1]
        if self._branches is None:
            self._branches = Branches(self._parents(), kernel_size, self._device)
        return convolve(x, weight, self._branches.taps, x.new_zeros(kernel_size - 1, x.shape[1]))

    def recur(self, layer: int, qkv: Tensor, gates: DeltaGates) -> Tensor:
        assert self._branches
        heads, head_dim = qkv.shape[2:]
        empty_state = qkv.new_zeros(1, heads, head_dim, head_dim, dtype=torch.promote_types(qkv.dtype, torch.float32))
        return recur(qkv, gates, self._branches, empty_state)[0]

    def record_router_scores(self, layer: int, biased_scores: Tensor, top_k: int) -> None:
        if self.stats and self.stats.balance and top_k < biased_scores.shape[1]:
            self.stats.add_scores(layer, biased_scores, top_k, self._visits)

    def _node_tokens(self) -> Iterator[int]:
        return itertools.chain(*(sample.tokens[span] for sample, span in zip(self.samples, self._spans, strict=True)))

    @functools.cached_property
    def _ids(self) -> Indices:
        return np.fromiter(self._node_tokens(), np.int64, self.nodes)

    def _paths(self) -> Iterator[Indices]:
        """Yield the node at each position of each sample. Every path overwrites the one before."""
        path = np.empty(max(span.stop for span in self._spans), dtype=np.int64)
        nodes = 0
        for span in self._spans:
            count = span.stop - span.start
            path[span] = np.arange(nodes, nodes + count)
            nodes += count
            yield path[: span.stop]

    def _positions(self) -> Indices:
        return np.concatenate([np.arange(span.start, span.stop) for span in self._spans])

    def _subtree_ends(self) -> Indices:
        """Return, for each node, the first node after it that does not descend from it."""
        ends = np.empty(self.nodes, dtype=np.int64)
        nodes = 0
        next_starts = [span.start for span in self._spans[1:]] + [0]
        for path, span, next_start in zip(self._paths(), self._spans, next_starts, strict=True):
            nodes += span.stop - span.start
            ends[path[next_start:]] = nodes
        return ends

    def _parents(self) -> Indices:
        """Return each node's parent, or -1 for a root."""
        parents = np.arange(self.nodes) - 1
        for path, span in zip(self._paths(), self._spans, strict=True):
            if span.stop > span.start:
                parents[path[span.start]] = path[span.start - 1] if span.start else -1
        return parents

    @functools.cached_property
    def _runs(self) -> Runs:
        starts, stops = np.array([(span.start, span.stop) for span in self._spans]).T
        paths = np.zeros((len(stops), stops.max()), dtype=np.int64)
        for row, path in zip(paths, self._paths(), strict=True):
            row[: len(path)] = path
        return Runs(paths, np.arange(len(stops)), starts, stops - starts, self._device)

    @functools.cached_property
    def _visits(self) -> Tensor:
        """How many samples pass through each node, so that counts do not depend on how samples were packed."""
        visits = np.zeros(self._size, dtype=np.int64)
        for path in self._paths():
            visits[path] += 1
        return self._on_device(visits)

    def _padded(self, values: Indices) -> Indices:
        return np.pad(values, (0, self._size - self.nodes))

    def _on_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device, non_blocking=True)


def pack(
    samples: Sequence[TrainingSample],
    max_tokens: int,
    share: bool,
    replay: bool,
    device: torch.device,
    max_context: int | None,
    pad: bool = True,
) -> Iterator[MicroBatch]:
    """Yield micro-batches of at most `max_tokens` nodes. A longer sample is a micro-batch by itself.

    Samples that share a prefix of more than half of `max_tokens` stay together, so that it is computed once.
    Such a micro-batch may have `max_context` more nodes, or any number if that is None.
    `pad` rounds each up to one of a few sizes.
    """
    keys = {index: _node_keys(sample, replay) for index, sample in enumerate(samples) if sample.trained}
    # In sorted order, a sample shares the most with the one just before it.
    order = sorted(keys, key=keys.__getitem__)
    lengths = [samples[index].trained[-1] for index in order]
    shared = [0] * len(order)
    if share:
        for place in range(1, len(order)):
            key = keys[order[place]]
            shared[place] = _common_prefix(keys[order[place - 1]], key) * lengths[place] // len(key)
    del keys
    start = 0
    while start < len(order):
        end = _end_of_micro_batch(start, lengths, shared, max_tokens, max_context)
        yield MicroBatch(samples, order[start:end], [0, *shared[start + 1 : end]], replay, device, pad)
        start = end


def most_nodes(max_tokens: int, max_context: int, share: bool) -> int:
    """Return the most nodes, padding included, that `pack` puts in a micro-batch of samples within `max_context`."""
    if share and _is_long(max_context, max_tokens):
        return padded_size(max_tokens + max_context)
    return padded_size(max(max_tokens, max_context))


def _node_keys(sample: TrainingSample, replay: bool) -> bytes:
    """Return what must be equal for two samples to share a node, in as many bytes for each node.

    With replay, that includes the experts. The bytes are big-endian, so that they sort as the numbers do.
    """
    tokens = np.array(sample.inputs, dtype=">i8")
    if replay and len(sample.routes):
        routes = sample.routes[: len(tokens)].astype(">u2")
        return np.hstack([tokens[:, None].view(np.uint8), routes.view(np.uint8)]).tobytes()
    return tokens.tobytes()


def _common_prefix(one: bytes, other: bytes) -> int:
    size = min(len(one), len(other))
    differs = np.frombuffer(one, np.uint8, size) != np.frombuffer(other, np.uint8, size)
    return int(differs.argmax()) if differs.any() else size


def _is_long(prefix: int, max_tokens: int) -> bool:
    return 2 * prefix > max_tokens


def _end_of_micro_batch(
    start: int, lengths: list[int], shared: list[int], max_tokens: int, max_context: int | None
) -> int:
    """Return where to cut. What is shared across a cut is computed twice."""

    def first_beyond(limit: float) -> int:
        nodes = lengths[start]
        for end in range(start + 1, len(lengths)):
            nodes += lengths[end] - shared[end]
            if nodes > limit:
                return end
        return len(lengths)

    def cheapest_in_later_half(end: int) -> int:
        return end if end == len(lengths) else min(range(end, (start + end) // 2, -1), key=shared.__getitem__)

    def is_cheap(cut: int) -> bool:
        return cut == len(lengths) or not _is_long(shared[cut], max_tokens)

    end = first_beyond(max_tokens)
    cut = cheapest_in_later_half(end)
    if is_cheap(cut):
        return cut
    # Every cut near here would repeat a long prefix. Stop before the samples that share it, or else after them.
    furthest = first_beyond(math.inf if max_context is None else max_tokens + max_context)
    cuts = itertools.chain(range(end, start, -1), range(end, furthest + 1))
    return next(filter(is_cheap, cuts), cheapest_in_later_half(furthest))
