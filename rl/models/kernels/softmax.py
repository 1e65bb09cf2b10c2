"""From logits to the log-probabilities of chosen tokens, with no fp32 copy of the logits."""

from typing import Any

import torch
from torch import Tensor, nn

from ninefold.rl.models.kernels import native
from ninefold.rl.models.kernels.gpu import ops


def log_softmax(logits: Tensor, used: int, scale: float) -> Tensor:
    """Return log-probabilities [rows, used], in fp32 at least. Columns from `used` on are padding."""
    logits = logits[:, :used].to(torch.promote_types(logits.dtype, torch.float32))
    return (logits if scale == 1 else logits * scale).log_softmax(-1)


def target_logprobs(logits: Tensor, targets: Tensor, used: int, scale: float) -> tuple[Tensor, Tensor]:
    """Return each row's log-probability of its target, and its entropy, which has no gradient."""
    if native.covers(logits, multiple=1) or ops.covers(logits):
        return _TargetLogprobs.apply(logits.contiguous(), targets.contiguous(), used, float(scale))
    logprobs = log_softmax(logits, used, scale)
    entropies = -(logprobs.detach().exp() * logprobs.detach()).sum(-1)
    return logprobs.gather(1, targets[:, None]).squeeze(1), entropies


class _TargetLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, used: int, scale: float) -> tuple[Tensor, Tensor]:
        chosen = logits[:, :used].gather(1, targets[:, None]).squeeze(1).float()
        if logits.is_cpu:
            log_totals, entropies = _empty_per_row(logits, used, scale)
            native.call("normalize", logits, log_totals, entropies, *logits.shape, used, scale)
        else:
            log_totals, entropies = _normalize_op(logits, used, scale)
        ctx.save_for_backward(logits, targets, log_totals)
        ctx.mark_non_differentiable(entropies)
        ctx.settings = used, scale
        return chosen * scale - log_totals, entropies

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor, None, None, None]:
        # Under activation checkpointing they can be unpacked only once.
        saved = ctx.saved_tensors
        if not saved[0].is_cpu:
            return _logprob_backward_op(*saved, d_out[0].contiguous(), *ctx.settings), None, None, None
        d_logits = torch.empty_like(saved[0])
        arguments = (d_out[0].contiguous(), d_logits, *d_logits.shape, *ctx.settings)
        native.call("logprob_backward", *saved, *arguments)
        return d_logits, None, None, None


def _empty_per_row(logits: Tensor, used: int, scale: float) -> tuple[Tensor, Tensor]:
    first = logits.new_empty(len(logits), dtype=torch.float32)
    return first, torch.empty_like(first)


@ops.triton_op("softmax", "normalize", fake=_empty_per_row)
def _normalize_op(logits: Tensor, used: int, scale: float) -> tuple[Tensor, Tensor]:
    """Return each row's log-sum-exp and its entropy."""
    logprobs = log_softmax(logits, used, scale)
    return (logits[:, :used].float() * scale).logsumexp(-1), -(logprobs.exp() * logprobs).sum(-1)


@ops.triton_op("softmax", "logprob_backward", fake=lambda logits, *_: torch.empty_like(logits))
def _logprob_backward_op(
    logits: Tensor, targets: Tensor, log_totals: Tensor, d_out: Tensor, used: int, scale: float
) -> Tensor:
    probabilities = (logits[:, :used].float() * scale - log_totals[:, None]).exp()
    d_used = (nn.functional.one_hot(targets, used) - probabilities) * (d_out[:, None] * scale)
    return nn.functional.pad(d_used, (0, logits.shape[1] - used)).to(logits.dtype)
