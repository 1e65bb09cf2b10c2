"""Samples packed into a token tree, so that a forward pass computes each shared prefix once."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from ninefold.harnesses.tokens.routes import Routes, as_routes, equal_with_routes
from ninefold.rl.models.forward_stats import ForwardStats
from ninefold.rl.models.hardware import padded_size
from ninefold.rl.models.kernels.attention import Runs, attend, largest_logits
from ninefold.rl.models.kernels.branches import Branches
from ninefold.rl.models.kernels.convolution import convolve
from ninefold.rl.models.kernels.recurrence import recur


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

    __eq__ = equal_with_routes

    @property
    def inputs(self) -> Sequence[int]:
        """The tokens that the model reads. Nothing is predicted from the last trained token or from what follows."""
        return self.tokens[: self.trained[-1]]


class MicroBatch:
    """The samples of one forward pass, as a `HybridTree`. Each adds the nodes that the one before it lacks."""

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
    ) -> None:
        """`indices` are indices in `samples`. Each has its first `shared` tokens in common with the one before."""
        self.indices = indices
        self.samples = [samples[index] for index in indices]
        # For each sample, the node at each position.
        paths = np.zeros((len(indices), max(sample.trained[-1] for sample in self.samples)), dtype=np.int64)
        tokens: list[int] = []
        positions: list[int] = []
        routes: list[Routes] = []
        counts = []
        for index, (sample, start) in enumerate(zip(self.samples, shared, strict=True)):
            end = sample.trained[-1]
            paths[index, :start] = paths[index - 1, :start]
            paths[index, start:end] = np.arange(len(tokens), len(tokens) + end - start)
            tokens += sample.tokens[start:end]
            positions += range(start, end)
            if replay and len(sample.routes):
                routes.append(sample.routes[start:end])
            counts.append(end - start)
        self._runs = Runs(paths, np.arange(len(indices)), np.array(shared), np.array(counts), device)

        padding = padded_size(len(tokens)) - len(tokens)
        self.tokens = torch.tensor(tokens + [0] * padding, device=device)
        self.positions = torch.tensor(positions + [0] * padding, device=device)
        self.routes: Tensor | None = None
        if routes:
            routes.append(routes[0][:1].repeat(padding, 0))
            self.routes = torch.from_numpy(np.concatenate(routes)).to(device).long()

        targets = [sample.tokens[position] for sample in self.samples for position in sample.trained]
        predictors = [path[np.array(sample.trained) - 1] for path, sample in zip(paths, self.samples, strict=True)]
        self.targets = torch.tensor(targets, device=device)
        """The trained tokens of all samples, in order."""
        self.predictors = torch.from_numpy(np.concatenate(predictors)).to(device)
        """For each target, the node that predicts it."""

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None = None
    ) -> Tensor:
        if self.stats and self.stats.threshold:
            # The norms bound the logits, and nearly always show that there is no need to compute them.
            query_norm, key_norm = (x.detach().float().norm(dim=-1).max() for x in (query, key))
            if scale * query_norm * key_norm > self.stats.threshold:
                largest = largest_logits(query, key, self._runs, scale, window)
                self.stats.merge(ForwardStats(logits={layer: largest.cpu()}))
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
        # The kernel takes one size for all three.
        value_size = value.shape[-1]
        widest = max(value_size, key.shape[-1])
        query, key, value = (nn.functional.pad(x, (0, widest - x.shape[-1])) for x in (query, key, value))
        return self.attend(layer, query, key, value, scale)[..., :value_size]

    def convolve(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        kernel_size = weight.shape[-1]
        if self._branches is None:
            self._branches = Branches(self._parents(), kernel_size, self._runs.device)
        return convolve(x, weight, self._branches.taps, x.new_zeros(kernel_size - 1, x.shape[1]))

    def recur(self, layer: int, qkv: Tensor, g: Tensor, beta: Tensor, bounded: bool) -> Tensor:
        assert self._branches
        empty_state = g.new_zeros(1, *g.shape[1:], g.shape[-1])
        return recur(qkv, g, beta, self._branches, empty_state, bounded)[0]

    def record_router_scores(self, layer: int, biased_scores: Tensor, top_k: int) -> None:
        if self.stats and self.stats.balance and top_k < biased_scores.shape[1]:
            self.stats.add_scores(layer, biased_scores, top_k, self._visits)

    def _parents(self) -> np.ndarray:
        """Return each node's parent, or -1 for a root."""
        runs = self._runs
        parents = np.arange(runs.counts.sum()) - 1
        used = runs.counts > 0
        first_nodes = (runs.counts.cumsum() - runs.counts)[used]
        first_positions = runs.first_positions[used]
        parents[first_nodes] = np.where(first_positions, runs.paths[used, first_positions - 1], -1)
        return parents

    @functools.cached_property
    def _visits(self) -> Tensor:
        """How many samples pass through each node, so that counts do not depend on how samples were packed."""
        paths = [path[: sample.trained[-1]] for path, sample in zip(self._runs.paths, self.samples, strict=True)]
        return torch.from_numpy(np.bincount(np.concatenate(paths), minlength=len(self.tokens))).to(self._runs.device)


def pack(
    samples: Sequence[TrainingSample], max_tokens: int, share: bool, replay: bool, device: torch.device
) -> Iterator[MicroBatch]:
    """Yield micro-batches of at most `max_tokens` nodes. A longer sample is a micro-batch by itself."""
    keys = {index: _node_keys(sample, replay) for index, sample in enumerate(samples) if sample.trained}
    # In sorted order, a sample shares the most with the one just before it.
    order = sorted(keys, key=keys.__getitem__)
    lengths = [len(keys[index]) for index in order]
    shared = [0] * len(order)
    if share:
        for place in range(1, len(order)):
            shared[place] = _common_prefix(keys[order[place - 1]], keys[order[place]])
    start = 0
    while start < len(order):
        end = _end_of_micro_batch(start, lengths, shared, max_tokens)
        yield MicroBatch(samples, order[start:end], [0, *shared[start + 1 : end]], replay, device)
        start = end


def _node_keys(sample: TrainingSample, replay: bool) -> list[object]:
    """Return what must be equal for two samples to share a node. With replay, that includes the experts."""
    if replay and len(sample.routes):
        # Big-endian bytes sort as the numbers do.
        experts = [row.tobytes() for row in sample.routes.astype(">i2")]
        return list(zip(sample.inputs, experts, strict=False))
    return list(sample.inputs)


def _end_of_micro_batch(start: int, lengths: list[int], shared: list[int], max_tokens: int) -> int:
    nodes = lengths[start]
    for end in range(start + 1, len(lengths)):
        nodes += lengths[end] - shared[end]
        if nodes > max_tokens:
            # What is shared across a cut is computed twice, so cut where that is least, in the later half.
            return min(range(end, (start + end) // 2, -1), key=shared.__getitem__)
    return len(lengths)


def _common_prefix(one: list[object], other: list[object]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
