"""From logits to the log-probabilities of chosen tokens, with no fp32 copy of the logits."""

from typing import Any

import torch
from torch import Tensor

from ninefold.rl.models.kernels import native


def log_softmax(logits: Tensor, used: int, scale: float | Tensor) -> Tensor:
    """Return log-probabilities [rows, used], in fp32 at least. Columns from `used` on are padding."""
    return (logits[:, :used].to(torch.promote_types(logits.dtype, torch.float32)) * scale).log_softmax(-1)


def target_logprobs(logits: Tensor, targets: Tensor, used: int, scale: float) -> tuple[Tensor, Tensor]:
    """Return each row's log-probability of its target, and its entropy, which has no gradient."""
    if native.covers(logits, multiple=1):
        return _TargetLogprobs.apply(logits.contiguous(), targets.contiguous(), used, float(scale))
    logprobs = log_softmax(logits, used, scale)
    entropies = -(logprobs.detach().exp() * logprobs.detach()).sum(-1)
    return logprobs.gather(1, targets[:, None]).squeeze(1), entropies


class _TargetLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, used: int, scale: float) -> tuple[Tensor, Tensor]:
        chosen = logits[:, :used].gather(1, targets[:, None]).squeeze(1).float()
        log_totals = torch.empty_like(chosen)
        entropies = torch.empty_like(chosen)
        native.call("normalize", logits, log_totals, entropies, *logits.shape, used, scale)
        ctx.save_for_backward(logits, targets, log_totals)
        ctx.mark_non_differentiable(entropies)
        ctx.settings = used, scale
        return chosen * scale - log_totals, entropies

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor, None, None, None]:
        # Under activation checkpointing they can be unpacked only once.
        saved = ctx.saved_tensors
        d_logits = torch.empty_like(saved[0])
        arguments = (d_out[0].contiguous(), d_logits, *d_logits.shape, *ctx.settings)
        native.call("logprob_backward", *saved, *arguments)
        return d_logits, None, None, None
