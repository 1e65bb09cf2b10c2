"""The elementwise parts of a decoder layer."""

from typing import Any

import torch
from torch import Tensor, nn

from ninefold.rl.models.k3 import situ
from ninefold.rl.models.kernels import native
from ninefold.rl.models.kernels.gpu import ops

_SITU_CAPS = (situ.GATE_CAP, situ.UP_CAP)
_WEIGHT_GRADIENT_PARTS = 512
"""A few for each of a large GPU's multiprocessors."""


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Apply RMSNorm over the last axis."""
    if native.covers(x):
        return _RmsNorm.run(x.contiguous(), weight, float(epsilon))
    if ops.covers(x):
        return _GpuRmsNorm.apply(_by_head(x), weight, float(epsilon)).view(x.shape)
    return nn.functional.rms_norm(x, weight.shape, weight, epsilon)


def swiglu(gate_up: Tensor) -> Tensor:
    """Apply SwiGLU, from [..., 2 * width] to [..., width]."""
    if native.covers(gate_up, multiple=32):
        return _Glu.run(gate_up.contiguous(), "swiglu", ())
    if ops.covers(gate_up):
        return _gpu_glu(gate_up, ())
    gate, up = gate_up.chunk(2, -1)
    return nn.functional.silu(gate) * up


def situ_glu(gate_up: Tensor) -> Tensor:
    """Apply SiTU-GLU, which is K3's capped SwiGLU."""
    if native.covers(gate_up, multiple=32):
        return _Glu.run(gate_up.contiguous(), "situ_glu", _SITU_CAPS)
    if ops.covers(gate_up):
        return _gpu_glu(gate_up, _SITU_CAPS)
    return situ.situ_glu(gate_up)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to [nodes, heads, dim]. `cos` and `sin` are fp32 [nodes, dim], with `sin`'s first half negated."""
    if native.covers(x):
        return _Rotate.run(x.contiguous(), cos, sin, 1.0)
    if ops.covers(x):
        return _GpuRotate.apply(_by_head(x), cos.contiguous(), sin.contiguous(), 1.0)
    return _rotated(x, cos, sin)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return (x * cos[:, None] + x.roll(x.shape[-1] // 2, -1) * sin[:, None]).to(x.dtype)


def _rows_and_width(x: Tensor) -> tuple[int, int]:
    return x.numel() // x.shape[-1], x.shape[-1]


class _RmsNorm(native.Function):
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


class _Glu(native.Function):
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


class _Rotate(native.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
        ctx.angles = (cos, sin)
        out = torch.empty_like(x)
        native.call("rotate", x, cos, sin, out, *x.shape, direction)
        return out

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor, None, None, None]:
        return _Rotate.run(d_out[0].contiguous(), *ctx.angles, -1.0), None, None, None


def _by_head(x: Tensor) -> Tensor:
    """Return `x` as [nodes, heads, width]. Some of a projection's heads, such as the queries, need no copy."""
    x = x if x.ndim == 3 else x.reshape(-1, 1, x.shape[-1])
    return x if x.stride(2) == 1 else x.contiguous()


def _gpu_glu(gate_up: Tensor, caps: tuple[float, ...]) -> Tensor:
    out: Tensor = _GpuGlu.apply(gate_up.reshape(-1, gate_up.shape[-1]).contiguous(), caps)
    return out.view(*gate_up.shape[:-1], out.shape[1])


class _GpuRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        return _rms_norm_op(x, weight, epsilon)

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        parts = min(len(x), _WEIGHT_GRADIENT_PARTS)
        d_x, d_weights = _rms_norm_backward_op(x, weight, d_out[0].contiguous(), ctx.epsilon, parts)
        return d_x, d_weights.sum(0), None


class _GpuGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, caps: tuple[float, ...]) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.caps = caps
        return _glu_op(gate_up, caps)

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor, None]:
        return _glu_backward_op(*ctx.saved_tensors, d_out[0].contiguous(), ctx.caps), None


class _GpuRotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
        ctx.angles = (cos, sin)
        return _rotate_op(x, cos, sin, direction)

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor, None, None, None]:
        return _rotate_op(_by_head(d_out[0]), *ctx.angles, -1.0), None, None, None


def _empty_like_first(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _empty_norm_gradients(x: Tensor, weight: Tensor, d_out: Tensor, epsilon: float, parts: int) -> tuple[Tensor, ...]:
    return x.new_empty(x.shape), x.new_empty(parts, len(weight), dtype=torch.float32)


@ops.triton_op("layers", "rms_norm", fake=_empty_like_first)
def _rms_norm_op(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return nn.functional.rms_norm(x.float(), weight.shape, weight.float(), epsilon).to(x.dtype).contiguous()


@ops.triton_op("layers", "rms_norm_backward", fake=_empty_norm_gradients)
def _rms_norm_backward_op(
    x: Tensor, weight: Tensor, d_out: Tensor, epsilon: float, parts: int
) -> tuple[Tensor, Tensor]:
    """The weight's gradient is the sum of `parts` rows, and how they share it is left open."""
    scale = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    normed = x * scale
    d_normed = d_out.float() * weight
    d_x = (d_normed - normed * (d_normed * normed).mean(-1, keepdim=True)) * scale
    d_weight = (d_out * normed).sum((0, 1))
    return d_x.to(x.dtype).contiguous(), nn.functional.pad(d_weight[None], (0, 0, 0, parts - 1))


@ops.triton_op("layers", "rotate", fake=_empty_like_first)
def _rotate_op(x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    return _rotated(x, cos, direction * sin).contiguous()


@ops.triton_op("layers", "glu", fake=lambda gate_up, caps: gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2))
def _glu_op(gate_up: Tensor, caps: list[float]) -> Tensor:
    gate, up = gate_up.float().chunk(2, -1)
    gate_cap, up_cap = caps or (None, None)
    return (_capped(gate, gate_cap)[0] * gate.sigmoid() * _capped(up, up_cap)[0]).to(gate_up.dtype)


@ops.triton_op("layers", "glu_backward", fake=_empty_like_first)
def _glu_backward_op(gate_up: Tensor, d_out: Tensor, caps: list[float]) -> Tensor:
    gate, up = gate_up.float().chunk(2, -1)
    gate_cap, up_cap = caps or (None, None)
    capped_gate, gate_slope = _capped(gate, gate_cap)
    capped_up, up_slope = _capped(up, up_cap)
    opening = gate.sigmoid()
    d_gate = d_out * opening * capped_up * (gate_slope + capped_gate * (1 - opening))
    d_up = d_out * opening * capped_gate * up_slope
    return torch.cat([d_gate, d_up], -1).to(gate_up.dtype)


def _capped(x: Tensor, cap: float | None) -> tuple[Tensor, Tensor | float]:
    """Return `x` softly capped, and the slope there."""
    if cap is None:
        return x, 1.0
    tanh = (x / cap).tanh()
    return cap * tanh, 1 - tanh.square()
