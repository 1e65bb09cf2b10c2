"""Rows packed into a token tree, so that a forward pass computes once whatever they start with in common."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ninefold.rl.kernels.attention import Runs, attend
from ninefold.rl.policy.hardware import padded


@dataclass(frozen=True)
class Row:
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


class Pack:
    """One micro-batch. Each row adds the nodes that it does not share with the row before it."""

    def __init__(
        self, rows: Sequence[Row], members: list[int], shared: list[int], replay: bool, device: torch.device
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
        return attend(query, key, value, self._runs, scale)


def pack(rows: Sequence[Row], max_tokens: int, share: bool, replay: bool, device: torch.device) -> Iterator[Pack]:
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
        yield Pack(rows, order[start:end], [0, *shared[start + 1 : end]], replay, device)
        start = end


def _common_prefix(one: list[object], other: list[object]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
