"""The elementwise parts of a decoder layer, each in one pass. Their twins are in ../layers.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 2048
"""Elements that one program handles at a time, unless a row that it needs whole is longer."""


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """`x` is [nodes, heads, width], and only its last axis need be contiguous."""
    out = x.new_empty(x.shape)
    rows, tile = _whole_rows(x)
    grid = (triton.cdiv(rows, tile["ROWS"]),)
    _rms_norm[grid](x, weight, out, rows, *x.shape[1:], *x.stride()[:2], epsilon, **tile)
    return out


def rms_norm_backward(x: Tensor, weight: Tensor, d_out: Tensor, epsilon: float, parts: int) -> tuple[Tensor, Tensor]:
    """Return the gradient of `x`, and that of `weight` in fp32 parts [parts, width], which the caller sums."""
    d_x = x.new_empty(x.shape)
    d_weights = x.new_empty(parts, len(weight), dtype=torch.float32)
    rows, tile = _whole_rows(x)
    _rms_norm_backward[(parts,)](x, weight, d_out, d_x, d_weights, rows, *x.shape[1:], *x.stride()[:2], epsilon, **tile)
    return d_x, d_weights


def rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    """`x` is as in `rms_norm`. A direction of -1 turns the other way, which is the backward pass."""
    out = x.new_empty(x.shape)
    rows, tile = _whole_rows(x)
    grid = (triton.cdiv(rows, tile["ROWS"]),)
    _rotate[grid](x, cos, sin, out, rows, *x.shape[1:], *x.stride()[:2], direction, **tile)
    return out


def glu(gate_up: Tensor, caps: list[float]) -> Tensor:
    """SwiGLU of a contiguous [rows, 2 * width], or with the caps of its gate and its other half, SiTU-GLU."""
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    grid, tile = _any_tiles(out)
    _glu[grid](gate_up, out, *out.shape, *(caps or (0.0, 0.0)), **tile)
    return out


def glu_backward(gate_up: Tensor, d_out: Tensor, caps: list[float]) -> Tensor:
    """Return the gradient of `glu`'s input."""
    d_gate_up = torch.empty_like(gate_up)
    grid, tile = _any_tiles(d_out)
    _glu_backward[grid](gate_up, d_out, d_gate_up, *d_out.shape, *(caps or (0.0, 0.0)), **tile)
    return d_gate_up


def _whole_rows(x: Tensor) -> tuple[int, dict[str, int]]:
    """Return the number of rows of [nodes, heads, width], and a tile that holds some of them whole."""
    columns = triton.next_power_of_2(x.shape[2])
    tile = {"ROWS": max(1, _TILE // columns), "COLUMNS": columns, "num_warps": 4 if columns <= _TILE else 8}
    return x.shape[0] * x.shape[1], tile


def _any_tiles(x: Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    """Return a grid over a matrix, and its tile."""
    columns = min(triton.next_power_of_2(x.shape[1]), 256)
    rows = _TILE // columns
    return (triton.cdiv(x.shape[0], rows), triton.cdiv(x.shape[1], columns)), {"ROWS": rows, "COLUMNS": columns}


@triton.jit(do_not_specialize=["rows"])
def _rms_norm(
    x,
    weight,
    out,
    rows,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    node_stride,
    head_stride,
    epsilon,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row, column, inside = _tile(tl.program_id(0), 0, rows, WIDTH, ROWS, COLUMNS)
    values = _load(x + row // HEADS * node_stride + row % HEADS * head_stride + column, inside)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + epsilon)
    tl.store(out + row * WIDTH + column, values * scale * _load(weight + column, column < WIDTH), inside)


@triton.jit(do_not_specialize=["rows"])
def _rms_norm_backward(
    x,
    weight,
    d_out,
    d_x,
    d_weights,
    rows,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    node_stride,
    head_stride,
    epsilon,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Each program sums its own part of the weight's gradient. Atomic adds would give another sum on each run."""
    columns = tl.arange(0, COLUMNS)
    weights = _load(weight + columns, columns < WIDTH)[None, :]
    d_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    index = tl.program_id(0)
    while index * ROWS < rows:
        row, column, inside = _tile(index, 0, rows, WIDTH, ROWS, COLUMNS)
        values = _load(x + row // HEADS * node_stride + row % HEADS * head_stride + column, inside)
        scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + epsilon)
        normed = tl.where(inside, values * scale, 0.0)
        upstream = _load(d_out + row * WIDTH + column, inside)
        d_weight += upstream * normed
        d_normed = upstream * weights
        along = tl.sum(d_normed * normed, 1, keep_dims=True) / WIDTH
        tl.store(d_x + row * WIDTH + column, (d_normed - normed * along) * scale, inside)
        index += tl.num_programs(0)
    tl.store(d_weights + tl.program_id(0) * WIDTH + columns, tl.sum(d_weight, 0), columns < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _rotate(
    x,
    cos,
    sin,
    out,
    rows,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    node_stride,
    head_stride,
    direction,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row, column, inside = _tile(tl.program_id(0), 0, rows, WIDTH, ROWS, COLUMNS)
    head = x + row // HEADS * node_stride + row % HEADS * head_stride
    angle = row // HEADS * WIDTH + column
    own = _load(head + column, inside) * _load(cos + angle, inside)
    partner = _load(head + (column + WIDTH // 2) % WIDTH, inside) * _load(sin + angle, inside)
    tl.store(out + row * WIDTH + column, own + direction * partner, inside)


@triton.jit(do_not_specialize=["rows"])
def _glu(
    gate_up,
    out,
    rows,
    WIDTH: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row, column, inside = _tile(tl.program_id(0), tl.program_id(1), rows, WIDTH, ROWS, COLUMNS)
    at = row * 2 * WIDTH + column
    gate = _load(gate_up + at, inside)
    capped_gate, _ = _capped(gate, GATE_CAP)
    capped_up, _ = _capped(_load(gate_up + at + WIDTH, inside), UP_CAP)
    tl.store(out + row * WIDTH + column, capped_gate * tl.sigmoid(gate) * capped_up, inside)


@triton.jit(do_not_specialize=["rows"])
def _glu_backward(
    gate_up,
    d_out,
    d_gate_up,
    rows,
    WIDTH: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row, column, inside = _tile(tl.program_id(0), tl.program_id(1), rows, WIDTH, ROWS, COLUMNS)
    at = row * 2 * WIDTH + column
    gate = _load(gate_up + at, inside)
    capped_gate, gate_slope = _capped(gate, GATE_CAP)
    capped_up, up_slope = _capped(_load(gate_up + at + WIDTH, inside), UP_CAP)
    opening = tl.sigmoid(gate)
    upstream = _load(d_out + row * WIDTH + column, inside) * opening
    tl.store(d_gate_up + at, upstream * capped_up * (gate_slope + capped_gate * (1 - opening)), inside)
    tl.store(d_gate_up + at + WIDTH, upstream * capped_gate * up_slope, inside)


@triton.jit
def _capped(x, CAP: tl.constexpr):
    """Return CAP * tanh(x / CAP) and its slope. A cap of 0 stands for none."""
    if CAP == 0:
        slope = tl.full(x.shape, 1.0, tl.float32)
    else:
        tanh = 2 * tl.sigmoid(x * (2 / CAP)) - 1
        x = CAP * tanh
        slope = 1 - tanh * tanh
    return x, slope


@triton.jit
def _tile(down, across, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Return the rows [ROWS, 1] and columns [1, COLUMNS] of one tile of a matrix, and which elements exist."""
    row = down.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < WIDTH)


@triton.jit
def _load(pointers, inside):
    return tl.load(pointers, inside, other=0.0).to(tl.float32)
