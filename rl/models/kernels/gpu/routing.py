"""Choosing experts, and moving tokens to and from them. The twins are in ../routing.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 1024


def top_k(scores: Tensor, count: int) -> Tensor:
    """Return the columns of each contiguous row's `count` largest scores, from the largest down."""
    rows, experts = scores.shape
    chosen = scores.new_empty(rows, count, dtype=torch.int64)
    columns = triton.next_power_of_2(experts)
    at_once = max(1, _TILE // columns)
    _top_k[(triton.cdiv(rows, at_once),)](scores, chosen, rows, experts, count, ROWS=at_once, COLUMNS=columns)
    return chosen


def sort_by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each sorted row's token, the row of each entry of `chosen`, and where each expert's rows end."""
    tokens = chosen.new_empty(chosen.numel())
    places = torch.empty_like(chosen)
    ends = chosen.new_empty(experts, dtype=torch.int32)
    _sort_by_expert[(experts,)](chosen, tokens, places, ends, chosen.numel(), chosen.shape[1], SIZE=_TILE)
    return tokens, places, ends


def combine(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """Return, for each token, the weighted sum of its rows. All three tensors are contiguous."""
    tokens, count = places.shape
    width = rows.shape[1]
    out = rows.new_empty(tokens, width)
    columns = min(triton.next_power_of_2(width), _TILE)
    at_once = _TILE // columns
    grid = (triton.cdiv(tokens, at_once), triton.cdiv(width, columns))
    _combine[grid](rows, places, weights, out, tokens, width, count, ROWS=at_once, COLUMNS=columns)
    return out


@triton.jit(do_not_specialize=["rows"])
def _top_k(scores, chosen, rows, EXPERTS: tl.constexpr, COUNT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    free = (row < rows) & (column < EXPERTS)
    values = tl.load(scores + row * EXPERTS + column, free, other=0.0).to(tl.float32)
    # A row of NaNs must still name real experts, or later kernels would read out of bounds.
    values = tl.where(values == values, values, float("inf"))
    for slot in range(COUNT):
        best = tl.max(tl.where(free, values, float("-inf")), 1, keep_dims=True)
        first = tl.min(tl.where(free & (values == best), column, COLUMNS), 1, keep_dims=True)
        tl.store(chosen + row * COUNT + slot, first, row < rows)
        free = free & (column != first)


@triton.jit(do_not_specialize=["entries"])
def _sort_by_expert(chosen, tokens, places, ends, entries, COUNT: tl.constexpr, SIZE: tl.constexpr):
    """A stable counting sort. Each expert's program counts the earlier experts' rows, and then places its own."""
    expert = tl.program_id(0)
    earlier = tl.zeros((SIZE,), tl.int32)
    start = tl.full((), 0, tl.int32)
    while start < entries:
        entry = start + tl.arange(0, SIZE)
        earlier += (tl.load(chosen + entry, entry < entries, other=expert) < expert).to(tl.int32)
        start += SIZE

    end = tl.sum(earlier, 0)
    start = tl.full((), 0, tl.int32)
    while start < entries:
        entry = start + tl.arange(0, SIZE)
        own = tl.load(chosen + entry, entry < entries, other=-1) == expert
        row = end + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(tokens + row, entry // COUNT, own)
        tl.store(places + entry, row, own)
        end += tl.sum(own.to(tl.int32), 0)
        start += SIZE
    tl.store(ends + expert, end)


@triton.jit(do_not_specialize=["tokens"])
def _combine(
    rows,
    places,
    weights,
    out,
    tokens,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < WIDTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for slot in tl.static_range(COUNT):
        row = tl.load(places + token * COUNT + slot, token < tokens, other=0)
        weight = tl.load(weights + token * COUNT + slot, token < tokens, other=0.0).to(tl.float32)
        total += weight * tl.load(rows + row * WIDTH + column, inside, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, total, inside)
