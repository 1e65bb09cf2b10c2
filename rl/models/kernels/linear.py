"""A linear layer that is quick for the few rows of a decoding step."""

import torch
from torch import Tensor, nn

from ninefold.rl.models.kernels import native

_MOST_ROWS = 48


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`, where `x` is [rows, inputs]."""
    if 0 < len(x) <= _MOST_ROWS and not torch.is_grad_enabled() and native.covers(x):
        out = x.new_empty(len(x), len(weight))
        native.call("thin_linear", x.contiguous(), weight, out, len(x), *weight.shape)
        return out if bias is None else out + bias
    return nn.functional.linear(x, weight, bias)
