"""Rows packed into token trees, so that a forward pass computes a group's shared tokens once."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ninefold.rl.policy.attention import ancestor_mask, attention_dtype, masked_attention
from ninefold.rl.policy.hardware import padded


@dataclass(frozen=True)
class Row:
    """One unbroken context. The last three fields have an entry for each trained token."""

    tokens: Sequence[int]
    group: int | None
    """Rows of one group share the tokens that they start with. None shares nothing."""
    trained: Sequence[int]
    """Positions in `tokens`, ascending."""
    advantages: Sequence[float] = ()
    sampling_logprobs: Sequence[float] = ()


@dataclass
class _Tree:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    owners: list[int] = field(default_factory=list)
    """For each node, which of `paths` made it."""
    paths: list[list[int]] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)

    def add(self, row: int, tokens: list[int], shared: int) -> None:
        """`shared` tokens are in common with the row added last."""
        start = len(self.tokens)
        self.tokens += tokens[shared:]
        self.positions += range(shared, len(tokens))
        self.owners += [len(self.paths)] * (len(tokens) - shared)
        self.paths.append([*(self.paths[-1][:shared] if shared else ()), *range(start, len(self.tokens))])
        self.rows.append(row)

    @property
    def width(self) -> int:
        return padded(len(self.tokens), least=16)


class Pack:
    """One micro-batch. Trees of equal width lie side by side, so attention takes them as one block."""

    def __init__(self, rows: Sequence[Row], trees: list[_Tree], dtype: torch.dtype, device: torch.device) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        sources: list[int] = []
        self.rows = [row for tree in trees for row in tree.rows]
        for tree in trees:
            for row, path in zip(tree.rows, tree.paths, strict=True):
                sources += [len(tokens) + path[position - 1] for position in rows[row].trained]
            filler = [0] * (tree.width - len(tree.tokens))
            tokens += tree.tokens + filler
            positions += tree.positions + filler
        self._blocks: list[tuple[int, int, Tensor | None]] = []
        for width, run in itertools.groupby(trees, lambda tree: tree.width):
            block = list(run)
            self._blocks.append((len(block), width, _mask(block, attention_dtype(dtype, device), device)))
        filler = [0] * (padded(len(tokens)) - len(tokens))
        self._sizes = [count * width for count, width, _ in self._blocks] + [len(filler)]
        self.tokens = torch.tensor(tokens + filler, device=device)
        self.positions = torch.tensor(positions + filler, device=device)
        # Trained token i is `targets[i]`, predicted at node `predictors[predicted_by[i]]`.
        self.predictors, self.predicted_by = torch.tensor(sources, device=device).unique(return_inverse=True)
        self.targets = torch.tensor([rows[r].tokens[p] for r in self.rows for p in rows[r].trained], device=device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        queries, keys, values = (part.split(self._sizes) for part in (query, key, value))
        outputs = []
        for (count, width, mask), *parts in zip(self._blocks, queries, keys, values, strict=False):
            q, k, v = (part.unflatten(0, (count, width)).transpose(1, 2) for part in parts)
            outputs.append(masked_attention(q, k, v, mask, scale))
        return torch.cat([*outputs, torch.zeros_like(queries[-1])])


def pack(rows: Sequence[Row], max_tokens: int, dtype: torch.dtype, device: torch.device) -> Iterator[Pack]:
    """Micro-batches of about `max_tokens` nodes at most. A longer row is a micro-batch by itself."""
    batch: list[_Tree] = []
    size = 0
    for tree in sorted(_grow_trees(rows, max_tokens), key=lambda tree: tree.width):
        if batch and size + tree.width > max_tokens:
            yield Pack(rows, batch, dtype, device)
            batch, size = [], 0
        batch.append(tree)
        size += tree.width
    if batch:
        yield Pack(rows, batch, dtype, device)


def _grow_trees(rows: Sequence[Row], max_tokens: int) -> list[_Tree]:
    # Nothing is predicted from the last trained token or from what follows it.
    inputs = {index: list(row.tokens[: row.trained[-1]]) for index, row in enumerate(rows) if row.trained}
    trees: list[_Tree] = []
    last = None
    # In sorted order, a row shares the most with the one just before it.
    for index in sorted(inputs, key=lambda index: (rows[index].group or 0, inputs[index])):
        tokens, shared = inputs[index], 0
        if last is not None and rows[index].group is not None and rows[index].group == rows[last].group:
            shared = _common_prefix(tokens, inputs[last])
        if not shared or len(trees[-1].tokens) + len(tokens) - shared > max_tokens:
            trees.append(_Tree())
            shared = 0
        trees[-1].add(index, tokens, shared)
        last = index
    return trees


def _common_prefix(one: list[int], other: list[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _mask(trees: list[_Tree], dtype: torch.dtype, device: torch.device) -> Tensor | None:
    if all(tree.positions[-1] == len(tree.tokens) - 1 for tree in trees):
        return None
    width = trees[0].width
    paths = np.ones((len(trees), width, width), dtype=bool)
    for block, tree in zip(paths, trees, strict=True):
        members = np.zeros((len(tree.paths), width), dtype=bool)
        for member, path in zip(members, tree.paths, strict=True):
            member[path] = True
        block[: len(tree.owners)] = members[tree.owners]
    return ancestor_mask(paths, np.arange(width)[None], dtype, device)
