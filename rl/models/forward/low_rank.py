"""Gradients for an adapter that is already merged into a weight, without the weight's own gradient.

The weight is `base + left @ right`. Its gradient would be a third of a linear layer's work, and the two thin matrices'
gradients are next to none.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ninefold.rl.models.kernels.linear import linear

LEFT = ".lora_left"
"""After a module's name, this names its [outputs, rank] matrix."""
RIGHT = ".lora_right"
"""After a module's name, this names its [rank, inputs] matrix."""
GRADIENT = ".gradient"
"""After a module's name, this names the total that its weight's gradient is added to."""


def adapted_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, weights: Mapping[str, Tensor], module: str
) -> Tensor:
    """Return `linear(x, weight, bias)`. If `weights` has the module's thin matrices, they get the weight's gradient."""
    if module + LEFT not in weights:
        return linear(x, weight, bias, weights.get(module + GRADIENT))
    # What the backward pass needs is saved before the matmul, so activation checkpointing can skip a layer's last one.
    stand_in = _ThinGradients.apply(x, weights[module + LEFT], weights[module + RIGHT])
    out: Tensor = _ShareGradient.apply(linear(x, weight.detach(), bias), stand_in)
    return out


class _ThinGradients(torch.autograd.Function):
    """Returns a stand-in for the layer's output, which has no values and takes the output's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(x, left, right)
        return x.new_empty_strided((len(x), len(left)), (0, 0))

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[None, Tensor, Tensor]:
        x, left, right = ctx.saved_tensors
        return None, d_out[0].T @ (x @ right.T), (d_out[0] @ left).T @ x


class _ShareGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, stand_in: Tensor) -> Tensor:
        # Otherwise autograd would return a view, which nothing could then change in place.
        ctx.mark_dirty(out)
        return out

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor, Tensor]:
        return d_out[0], d_out[0]
