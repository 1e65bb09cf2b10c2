"""Rows packed into a token tree, so that a forward pass computes once whatever they start with in common."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ninefold.rl.models.forward_stats import ForwardStats
from ninefold.rl.models.hardware import padded
from ninefold.rl.models.kernels.attention import Runs, attend, largest_logits
from ninefold.rl.models.kernels.branches import Branches
from ninefold.rl.models.kernels.convolution import convolve
from ninefold.rl.models.kernels.recurrence import recur


@dataclass(frozen=True)
class TrainingSample:
    """One unbroken context."""

    tokens: Sequence[int]
    trained: Sequence[int]
    """Positions in `tokens`, ascending. The next two fields have an entry for each."""
    advantages: Sequence[float] = ()
    sampling_logprobs: Sequence[float] = ()
    routes: Sequence[Sequence[int]] = ()
    """For each token, the experts that the engine chose in every layer."""

    @property
    def inputs(self) -> Sequence[int]:
        """Nothing is predicted from the last trained token or from what follows it."""
        return self.tokens[: self.trained[-1]]


class MicroBatch:
    """One micro-batch. Each row adds the nodes that it does not share with the row before it."""

    stats: ForwardStats | None = None
    _branches: Branches | None = None

    def __init__(
        self, rows: Sequence[TrainingSample], members: list[int], shared: list[int], replay: bool, device: torch.device
    ) -> None:
        self.members, self.rows = members, [rows[index] for index in members]
        paths = np.zeros((len(members), max(row.trained[-1] for row in self.rows)), dtype=np.int64)
        tokens: list[int] = []
        positions: list[int] = []
        routes: list[Sequence[int]] = []
        counts = []
        for index, (row, start) in enumerate(zip(self.rows, shared, strict=True)):
            end = row.trained[-1]
            paths[index, :start] = paths[index - 1, :start]
            paths[index, start:end] = np.arange(len(tokens), len(tokens) + end - start)
            tokens += row.tokens[start:end]
            positions += range(start, end)
            routes += row.routes[start:end] if replay else ()
            counts.append(end - start)
        self._runs = Runs(paths, np.arange(len(members)), np.array(shared), np.array(counts), device)
        filler = padded(len(tokens)) - len(tokens)
        self.tokens = torch.tensor(tokens + [0] * filler, device=device)
        self.positions = torch.tensor(positions + [0] * filler, device=device)
        self.routes = torch.tensor(routes + routes[:1] * filler, device=device) if routes else None
        # Trained token i is `targets[i]`, predicted at node `predictors[i]`.
        self.targets = torch.tensor([row.tokens[p] for row in self.rows for p in row.trained], device=device)
        predictors = [path[np.array(row.trained) - 1] for path, row in zip(paths, self.rows, strict=True)]
        self.predictors = torch.from_numpy(np.concatenate(predictors)).to(device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self.stats and (threshold := self.stats.threshold):
            # The lengths bound the logits, and nearly always show that there is no need to look.
            lengths = [x.detach().float().norm(dim=-1).max() for x in (query, key)]
            if scale * lengths[0] * lengths[1] > threshold:
                self.stats.absorb(ForwardStats(logits={layer: largest_logits(query, key, self._runs, scale).cpu()}))
        return attend(query, key, value, self._runs, scale)

    def attend_latent(
        self, layer: int, query: Tensor, latent: Tensor, shared: Tensor, expand: Tensor, scale: float
    ) -> Tensor:
        own, built = (
            query.shape[-1] - shared.shape[-1],
            (latent @ expand.flatten(0, 1).T).unflatten(1, expand.shape[:2]),
        )
        key, value = built.split([own, built.shape[-1] - own], -1)
        if key.shape == query.shape == value.shape:
            return self.attend(layer, query, key, value, scale)
        key, width = torch.cat([key, shared[:, None].expand(-1, len(expand), -1)], -1), value.shape[-1]
        widest = max(width, key.shape[-1])
        query, key, value = (nn.functional.pad(x, (0, widest - x.shape[-1])) for x in (query, key, value))
        return self.attend(layer, query, key, value, scale)[..., :width]

    def convolve(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        taps, runs = weight.shape[-1], self._runs
        if self._branches is None:
            parents, used = np.arange(runs.counts.sum()) - 1, runs.counts > 0
            firsts = runs.first_positions[used]
            parents[(runs.counts.cumsum() - runs.counts)[used]] = np.where(firsts, runs.paths[used, firsts - 1], -1)
            self._branches = Branches(parents, taps, runs.device)
        return convolve(x, weight, self._branches.taps, x.new_zeros(taps - 1, x.shape[1]))

    def recur(self, layer: int, qkv: Tensor, g: Tensor, beta: Tensor, bounded: bool) -> Tensor:
        assert self._branches
        return recur(qkv, g, beta, self._branches, g.new_zeros(1, *g.shape[1:], g.shape[-1]), bounded)[0]

    def note_scores(self, layer: int, biased: Tensor, count: int) -> None:
        if self.stats and self.stats.balance and count < biased.shape[1]:
            self.stats.add_scores(layer, biased, count, self._visits)

    @functools.cached_property
    def _visits(self) -> Tensor:
        """How many rows pass through each node, so that counts do not depend on how rows were packed."""
        nodes = np.concatenate([path[: row.trained[-1]] for path, row in zip(self._runs.paths, self.rows, strict=True)])
        return torch.from_numpy(np.bincount(nodes, minlength=len(self.tokens))).to(self._runs.device)


def pack(
    rows: Sequence[TrainingSample], max_tokens: int, share: bool, replay: bool, device: torch.device
) -> Iterator[MicroBatch]:
    """Micro-batches of at most `max_tokens` nodes. A longer row is a micro-batch by itself."""
    # Equal tokens that went to different experts are different nodes.
    keys: dict[int, list[object]] = {
        index: list(zip(row.inputs, row.routes, strict=False) if replay and row.routes else row.inputs)
        for index, row in enumerate(rows)
        if row.trained
    }
    # In sorted order, a row shares the most with the one just before it.
    order = sorted(keys, key=keys.__getitem__)
    shared = [_common_prefix(keys[order[i - 1]], keys[order[i]]) if share and i else 0 for i in range(len(order))]
    start = 0
    while start < len(order):
        end, size = start + 1, len(keys[order[start]])
        while end < len(order) and (size := size + len(keys[order[end]]) - shared[end]) <= max_tokens:
            end += 1
        if end < len(order):
            # What is shared across a cut is computed twice, so cut where that is least.
            end = min(range(end, (start + end) // 2, -1), key=shared.__getitem__)
        yield MicroBatch(rows, order[start:end], [0, *shared[start + 1 : end]], replay, device)
        start = end


def _common_prefix(one: list[object], other: list[object]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
