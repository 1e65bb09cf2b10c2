"""The quantiser of rl/mx.py in one pass. A test holds the two to equal bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 32
_BLOCKS_PER_PROGRAM = 64
_EXPONENT = tl.constexpr(0x7F800000)
_SMALLEST_SCALE = tl.constexpr(1 << 22)
"""The bits of 2 ** -127, which is subnormal."""


def fake_quantize(x: Tensor, bits: int) -> Tensor:
    """Round a contiguous tensor to MXFP4 or MXFP8, as `bits` says."""
    out = torch.empty_like(x)
    programs = triton.cdiv(x.numel(), _BLOCK * _BLOCKS_PER_PROGRAM)
    _fake_quantize[(programs,)](x, out, x.numel(), BITS=bits, SIZE=_BLOCK * _BLOCKS_PER_PROGRAM)
    return out


@triton.jit
def _fake_quantize(x, out, count, BITS: tl.constexpr, SIZE: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * SIZE + tl.arange(0, SIZE)
    values = tl.load(x + at, at < count, other=0.0).to(tl.float32)
    tl.store(out + at, quantized(values, BITS), at < count)


@triton.jit
def quantized(values, BITS: tl.constexpr):
    """Round a vector of fp32 values, in blocks of 32."""
    blocks = tl.reshape(values, (values.shape[0] // 32, 32))
    # Compared as integers, magnitudes keep their order and a NaN is the largest.
    magnitudes = blocks.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    largest = tl.max(magnitudes, 1, keep_dims=True)
    finite = largest < _EXPONENT
    largest = tl.where(finite, largest, 0)
    if BITS == 4:
        scales = _even_scales(largest)
        blocks = tl.maximum(tl.minimum(blocks, 6 * scales), -6 * scales)
        smallest_normal = scales
        shift = 1.5 * 2**22
    else:
        smallest_normal = _rceil_scales(largest) * (1 / 64)
        shift = 1.5 * 2**20
    binades = tl.maximum(_as_float(magnitudes & _EXPONENT), smallest_normal)
    rounded = tl.fma(binades, -shift, tl.fma(binades, shift, blocks))
    return tl.reshape(tl.where(finite, rounded, float("nan")), values.shape)


@triton.jit
def _even_scales(largest):
    scales = _as_float((largest + (1 << 21)) & _EXPONENT) * 0.25
    return _as_float(tl.maximum(scales.to(tl.int32, bitcast=True), _SMALLEST_SCALE))


@triton.jit
def _rceil_scales(largest):
    """Return exp2(ceil(log2(largest / 448))) as fp32 rounds it. A GPU's own log2 and exp2 are only approximate."""
    ratio = tl.div_rn(_as_float(largest), 448.0).to(tl.int32, bitcast=True)
    exponent = ratio >> 23
    fraction = (ratio & 0x7FFFFF).to(tl.float32) * 2**-23
    fraction = tl.where(exponent == 0, 2 * fraction - 1, fraction)
    # Just above a power of two the logarithm rounds back to a whole number, and only there does its value matter.
    whole = (exponent - 127).to(tl.float32)
    exponent += (whole + fraction * 1.4426950408889634 > whole).to(tl.int32)
    return _as_float(tl.maximum(exponent << 23, _SMALLEST_SCALE))


@triton.jit
def _as_float(bits):
    return bits.to(tl.float32, bitcast=True)
