"""Sending tokens through their experts on a GPU, in a few launches whose shapes do not depend on the routes."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ninefold.rl.models.kernels.gpu import ops

_ALIGNMENT = 16
"""The bytes of which `grouped_mm` needs a row to be a multiple."""
_MOST_GROUPS = 1023
_GROUPED_KERNEL_GENERATIONS = (9, 10)


def top_k(scores: Tensor, count: int) -> Tensor:
    """Return the columns of each row's `count` largest scores, as [rows, count]."""
    if ops.covers(scores):
        return _top_k_op(scores.detach().contiguous(), count)
    return scores.topk(count).indices


def can_group(*weights: Tensor) -> bool:
    """Whether `ExpertRows` can run experts with these weights, each [experts, outputs, inputs]."""
    aligned = all(size * weight.itemsize % _ALIGNMENT == 0 for weight in weights for size in weight.shape[1:])
    return aligned and ops.covers(weights[0]) and len(weights[0]) <= _MOST_GROUPS


def groups_without_sync(weight: Tensor) -> bool:
    """Whether `grouped_mm` is one kernel for this weight. Otherwise it reads the groups on the host, and loops."""
    if weight.is_cuda and torch.cuda.get_device_capability(weight.device)[0] not in _GROUPED_KERNEL_GENERATIONS:
        return False
    return weight.dtype == torch.bfloat16


class ExpertRows:
    """One row for each token and each expert that it chose, sorted by expert."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        """`chosen` is [tokens, experts per token]."""
        self._chosen = chosen.long().contiguous()
        self._tokens, self._places, self._ends = _sort_by_expert_op(self._chosen, experts)

    def spread(self, hidden: Tensor) -> Tensor:
        """Copy each token's hidden state to its rows."""
        return _Spread.apply(hidden, self._tokens, self._places)

    def linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Apply to each row its own expert's `weight` [experts, outputs, inputs] and `bias` [experts, outputs]."""
        out = grouped_linear(rows, weight, self._ends)
        if bias is None:
            return out
        return out + nn.functional.embedding(_by_row(self._chosen, self._places), bias)

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Return, for each token, the sum of its rows times its `weights` [tokens, experts per token]."""
        return _Combine.apply(rows.contiguous(), weights.contiguous(), self._tokens, self._places)


def grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Apply `weight` [experts, outputs, inputs] to rows that are sorted by expert. `ends` is where each one's end."""
    transposed = weight.mT
    if transposed.requires_grad and torch.is_grad_enabled():
        transposed.register_hook(functools.partial(_zero_idle_experts, ends))
    return nn.functional.grouped_mm(rows.contiguous(), transposed, offs=ends)


def _zero_idle_experts(ends: Tensor, gradient: Tensor) -> Tensor:
    """On Blackwell, `grouped_mm` leaves garbage in the gradient of an expert that had no rows."""
    idle = ends.diff(prepend=ends.new_zeros(1)) == 0
    return gradient.masked_fill_(idle[:, None, None], 0)


def _by_row(values: Tensor, places: Tensor) -> Tensor:
    """Put values [tokens, experts per token] in the order of the rows."""
    return values.new_empty(values.numel()).index_copy_(0, places.flatten(), values.flatten())


class _Spread(torch.autograd.Function):
    """`index_select`, whose own backward pass would add up in bf16, and in another order on each run."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return hidden.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor, None, None]:
        (places,) = ctx.saved_tensors
        return _combine_op(d_out[0].contiguous(), places, d_out[0].new_ones(places.shape)), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights, tokens, places)
        return _combine_op(rows, places, weights)

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor, Tensor, None, None]:
        rows, weights, tokens, places = ctx.saved_tensors
        spread = d_out[0].index_select(0, tokens)
        d_weights = (spread * rows).sum(1, dtype=torch.float32)[places]
        return spread.mul_(_by_row(weights, places)[:, None]), d_weights, None, None


@ops.triton_op("routing", "top_k", fake=lambda scores, count: scores.new_empty(len(scores), count, dtype=torch.int64))
def _top_k_op(scores: Tensor, count: int) -> Tensor:
    """Of equal scores, the first wins. A NaN counts as infinite."""
    scores = scores.masked_fill(scores.isnan(), torch.inf)
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count].contiguous()


def _empty_order(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    return chosen.new_empty(chosen.numel()), torch.empty_like(chosen), chosen.new_empty(experts, dtype=torch.int32)


@ops.triton_op("routing", "sort_by_expert", fake=_empty_order)
def _sort_by_expert_op(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    order = chosen.flatten().argsort(stable=True)
    ends = chosen.flatten().bincount(minlength=experts).cumsum(0, dtype=torch.int32)
    return order // chosen.shape[1], order.argsort().view_as(chosen), ends


@ops.triton_op("routing", "combine", fake=lambda rows, places, weights: rows.new_empty(len(places), rows.shape[1]))
def _combine_op(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    return (rows[places].float() * weights[..., None]).sum(1).to(rows.dtype)
