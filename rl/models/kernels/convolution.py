"""KDA's short causal convolution and its SiLU, along the paths of a token tree."""

from typing import Any

import torch
from torch import Tensor, nn

from ninefold.rl.models.kernels import native


def convolve(x: Tensor, weight: Tensor, taps: Tensor, tails: Tensor) -> Tensor:
    """Convolve `x` [nodes, channels] with a Conv1d's weight, and apply SiLU.

    `taps` comes from `Branches`, and `tails` [rows, channels] holds saved inputs. Nodes beyond `taps` are padding.
    """
    weight = weight.flatten(1).flip(1).T.contiguous()
    if native.covers(x):
        return _Convolve.run(x.contiguous(), weight, taps, tails)
    mixed = nn.functional.silu((gather_taps(x, taps, tails) * weight).sum(1))
    return nn.functional.pad(mixed, (0, 0, 0, len(x) - len(taps)))


def gather_taps(x: Tensor, taps: Tensor, tails: Tensor) -> Tensor:
    """Return the rows of `x` or `tails` that `taps` names, as [*taps.shape, channels]."""
    flat = taps.flatten()
    rows = torch.where(flat[:, None] < 0, tails.index_select(0, (~flat).clamp(0)), x.index_select(0, flat.clamp(0)))
    return rows.unflatten(0, taps.shape)


class _Convolve(native.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, taps: Tensor, tails: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, taps, tails)
        out = torch.empty_like(x)
        out[len(taps) :] = 0
        native.call("convolve", x, weight, taps, tails, out, len(taps), *weight.shape)
        return out

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor, Tensor, None, None]:
        inputs = ctx.saved_tensors
        x, weight, taps, _ = inputs
        d_x, d_weight = (torch.zeros_like(each, dtype=torch.float32) for each in (x, weight))
        native.call("convolve_backward", *inputs, d_out[0].contiguous(), d_x, d_weight, len(taps), *weight.shape)
        return d_x, d_weight, None, None
