"""The one quantiser: OCP microscaling formats, in blocks of 32 along the last axis.

MXFP4 (E2M1) scales follow the EVEN rule and MXFP8 (E4M3) scales follow RCEIL. Elements round to nearest, ties to even.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from ninefold.rl.models.kernels import native
from ninefold.rl.models.kernels.gpu import ops

Format = Literal["mxfp4", "mxfp8"]
BLOCK = 32
_BITS = {"mxfp4": 4, "mxfp8": 8}
_SMALLEST_SCALE = 2.0**-127
_E2M1_SIGN = 8
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_BLOCKS_IN_CACHE = 4096
# For each working type: the integer of the same width, and its mantissa and exponent bits.
_LAYOUT = {torch.float32: (torch.int32, 23, 8), torch.float64: (torch.int64, 52, 11)}


def fake_quantize(tensor: Tensor, format: Format) -> Tensor:
    """Return the nearest values that `format` can store, in the tensor's own dtype. Gradients pass straight through.

    A NaN or an infinity makes its whole block NaN.
    """
    if tensor.requires_grad and torch.is_grad_enabled():
        return _StraightThrough.apply(tensor, format)
    if format in _BITS and tensor.ndim and native.covers(tensor, multiple=BLOCK):
        tensor = tensor.contiguous()
        out = torch.empty_like(tensor)
        native.call("fake_quantize", tensor, out, tensor.numel(), _BITS[format])
        return out
    if format in _BITS and tensor.ndim and tensor.shape[-1] % BLOCK == 0 and ops.covers(tensor):
        return _fake_quantize_op(tensor.contiguous(), _BITS[format])
    return _rounded(tensor, format)


def pack_mxfp4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Encode [..., n] as `fake_quantize` rounds it, in bytes: codes [..., n / 2] and E8M0 scales [..., n / 32]."""
    values, scales = _quantize(weight.float(), "mxfp4")
    codes = torch.bucketize((values / scales).abs(), weight.new_tensor(_E2M1_MAGNITUDES, dtype=torch.float32))
    codes = torch.where(values < 0, codes + _E2M1_SIGN, codes).to(torch.uint8).reshape(weight.shape)
    exponents = (scales.squeeze(-1).view(torch.int32) >> 23).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4, exponents


def move_off_ties(weight: Tensor) -> Tensor:
    """Move each value that is midway between two MXFP4 values by one bf16 step, towards the one that it rounds to.

    The result rounds as `weight` does, and is exact in bf16 wherever `weight` is.
    """
    moved = weight.clone(memory_format=torch.contiguous_format)
    for blocks in moved.view(-1, BLOCK).split(_BLOCKS_IN_CACHE):
        rounded, scales = (each.squeeze(1) for each in _quantize(blocks, "mxfp4"))
        spacing = _floor_to_power_of_two_(blocks.abs()).clamp_(min=scales) / 2
        ties = torch.where((blocks - rounded).abs_() == spacing / 2)
        blocks[ties] = blocks[ties].bfloat16().nextafter(rounded[ties].bfloat16()).to(blocks.dtype)
    return moved


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, format: Format) -> Tensor:
        return fake_quantize(tensor.detach(), format)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


@ops.triton_op("mx", "fake_quantize", fake=lambda x, bits: torch.empty_like(x))
def _fake_quantize_op(x: Tensor, bits: int) -> Tensor:
    return _rounded(x, "mxfp4" if bits == 4 else "mxfp8")


def _rounded(tensor: Tensor, format: Format) -> Tensor:
    return _quantize(tensor, format)[0].reshape(tensor.shape).to(tensor.dtype)


def _quantize(tensor: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Return values [..., blocks, 32] and scales [..., blocks, 1]."""
    if tensor.ndim == 0 or tensor.shape[-1] % BLOCK:
        raise ValueError(f"the last axis must be a multiple of {BLOCK}, not shape {tuple(tensor.shape)}")
    blocks = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32)).unflatten(-1, (-1, BLOCK))
    magnitudes = blocks.abs()
    largest = magnitudes.amax(-1, keepdim=True)
    # NaN for a block that holds a NaN or an infinity, and 0 for any other.
    poison = largest * 0
    integer, mantissa_bits, _ = _LAYOUT[blocks.dtype]
    if format == "mxfp4":
        rounded = (largest.view(integer) + (1 << (mantissa_bits - 2))).view(blocks.dtype)
        scales = (_floor_to_power_of_two_(rounded) / 4).clamp_(min=_SMALLEST_SCALE) + poison
        blocks = torch.minimum(blocks, 6 * scales).clamp_(min=-6 * scales)
        kept_bits = 1
        smallest_normal = scales
    elif format == "mxfp8":
        # RCEIL never saturates, so there is nothing to clamp.
        scales = (largest / 448).log2_().ceil_().exp2_().clamp_(min=_SMALLEST_SCALE) + poison
        kept_bits = 3
        smallest_normal = scales / 64
    else:
        raise ValueError(f"format must be mxfp4 or mxfp8, not {format!r}")
    # Adding a large number and taking it off again makes the hardware round away all but `kept_bits` of the mantissa.
    binades = _floor_to_power_of_two_(magnitudes).clamp_(min=smallest_normal)
    shift = 1.5 * 2.0 ** (mantissa_bits - kept_bits)
    return torch.add(blocks, binades, alpha=shift).sub_(binades, alpha=shift), scales


def _floor_to_power_of_two_(values: Tensor) -> Tensor:
    integer, mantissa_bits, exponent_bits = _LAYOUT[values.dtype]
    values.view(integer).bitwise_and_(((1 << exponent_bits) - 1) << mantissa_bits)
    return values
