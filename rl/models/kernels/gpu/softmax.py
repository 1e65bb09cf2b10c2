"""The log-probabilities of chosen tokens, with no fp32 copy of the logits. The twins are in ../softmax.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 4096


def normalize(logits: Tensor, used: int, scale: float) -> tuple[Tensor, Tensor]:
    """Return the log-sum-exp and the entropy of each contiguous row's first `used` logits, times `scale`."""
    log_totals = logits.new_empty(len(logits), dtype=torch.float32)
    entropies = torch.empty_like(log_totals)
    sizes = (logits.shape[1], used)
    _normalize[(len(logits),)](logits, log_totals, entropies, *sizes, scale, COLUMNS=_COLUMNS, num_warps=8)
    return log_totals, entropies


def logprob_backward(
    logits: Tensor, targets: Tensor, log_totals: Tensor, d_out: Tensor, used: int, scale: float
) -> Tensor:
    """Return the logits' gradient, from that of each row's log-probability of its target."""
    d_logits = torch.empty_like(logits)
    rows, width = logits.shape
    grid = (rows, triton.cdiv(width, _COLUMNS))
    _logprob_backward[grid](logits, targets, log_totals, d_out, d_logits, width, used, scale, _COLUMNS, num_warps=8)
    return d_logits


@triton.jit
def _normalize(logits, log_totals, entropies, WIDTH: tl.constexpr, USED: tl.constexpr, scale, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)
    pointers = logits + row * WIDTH + columns
    largest = tl.full((COLUMNS,), float("-inf"), tl.float32)
    for start in range(0, USED, COLUMNS):
        values = tl.load(pointers + start, start + columns < USED, other=float("-inf")).to(tl.float32)
        largest = tl.maximum(largest, values)
    top = tl.max(largest, 0)

    totals = tl.zeros((COLUMNS,), tl.float32)
    moments = tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, USED, COLUMNS):
        inside = start + columns < USED
        below = (tl.load(pointers + start, inside, other=0.0).to(tl.float32) - top) * scale
        weights = tl.where(inside, tl.exp(below), 0.0)
        totals += weights
        moments += weights * below
    total = tl.sum(totals, 0)
    tl.store(log_totals + row, top * scale + tl.log(total))
    tl.store(entropies + row, tl.log(total) - tl.sum(moments, 0) / total)


@triton.jit
def _logprob_backward(
    logits, targets, log_totals, d_out, d_logits, WIDTH: tl.constexpr, USED: tl.constexpr, scale, COLUMNS: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    values = tl.load(logits + row * WIDTH + columns, columns < USED, other=float("-inf")).to(tl.float32)
    probabilities = tl.exp(values * scale - tl.load(log_totals + row))
    is_target = (columns == tl.load(targets + row)).to(tl.float32)
    gradient = (is_target - probabilities) * (tl.load(d_out + row) * scale)
    tl.store(d_logits + row * WIDTH + columns, gradient, columns < WIDTH)
