"""The elementwise parts of a decoder layer."""

from typing import Any

import torch
from torch import Tensor, nn

from ninefold.rl.models.k3 import situ
from ninefold.rl.models.kernels import native


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Apply RMSNorm over the last axis."""
    if native.covers(x):
        return _RmsNorm.apply(x.contiguous(), weight, float(epsilon))
    return nn.functional.rms_norm(x, weight.shape, weight, epsilon)


def swiglu(gate_up: Tensor) -> Tensor:
    """Apply SwiGLU, from [..., 2 * width] to [..., width]."""
    if native.covers(gate_up, multiple=32):
        return _Glu.apply(gate_up.contiguous(), "swiglu", ())
    gate, up = gate_up.chunk(2, -1)
    return nn.functional.silu(gate) * up


def situ_glu(gate_up: Tensor) -> Tensor:
    """Apply SiTU-GLU, which is K3's capped SwiGLU."""
    if native.covers(gate_up, multiple=32):
        return _Glu.apply(gate_up.contiguous(), "situ_glu", (situ.GATE_CAP, situ.UP_CAP))
    return situ.situ_glu(gate_up)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to [nodes, heads, dim]. `cos` and `sin` are fp32 [nodes, dim], with `sin`'s first half negated."""
    if native.covers(x):
        return _Rotate.apply(x.contiguous(), cos, sin, 1.0)
    return (x * cos[:, None] + x.roll(x.shape[-1] // 2, -1) * sin[:, None]).to(x.dtype)


def _rows_and_width(x: Tensor) -> tuple[int, int]:
    return x.numel() // x.shape[-1], x.shape[-1]


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        out = torch.empty_like(x)
        native.call("rms_norm", x, weight, out, *_rows_and_width(x), epsilon)
        return out

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        d_x = torch.empty_like(x)
        d_weights = torch.zeros(torch.get_num_threads(), len(weight), dtype=torch.float32)
        sizes = _rows_and_width(x)
        native.call("rms_norm_backward", x, weight, d_out[0].contiguous(), d_x, d_weights, *sizes, ctx.epsilon)
        return d_x, d_weights.sum(0), None


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, kernel: str, caps: tuple[float, ...]) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.kernel = kernel
        ctx.caps = caps
        out = gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2)
        native.call(kernel, gate_up, out, *_rows_and_width(out), *caps)
        return out

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor, None, None]:
        (gate_up,) = ctx.saved_tensors
        d_gate_up = torch.empty_like(gate_up)
        sizes = _rows_and_width(d_out[0])
        native.call(f"{ctx.kernel}_backward", gate_up, d_out[0].contiguous(), d_gate_up, *sizes, *ctx.caps)
        return d_gate_up, None, None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
        ctx.angles = (cos, sin)
        out = torch.empty_like(x)
        native.call("rotate", x, cos, sin, out, *x.shape, direction)
        return out

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor, None, None, None]:
        return _Rotate.apply(d_out[0].contiguous(), *ctx.angles, -1.0), None, None, None
