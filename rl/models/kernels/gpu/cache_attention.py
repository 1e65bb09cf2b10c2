"""Attention that follows a path table through the KV cache. Its twin is in ../cache_attention.py.

A lane is one query under one of the heads that share a KV head, so a program reads each key once for all of those.
When there are too few programs to fill the GPU, each context is split among several, as in Flash-Decoding, and a
second kernel merges their results. The grid never depends on a context's length, so a CUDA graph can hold it.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

_WANTED_PROGRAMS = 512
"""About four for each of an H100's multiprocessors."""
_MAX_SPLITS = 32
_SMALLEST_DOT = 16
_BLOCK_BYTES = 1 << 14
"""For a program's queries, and for the keys that it reads at a time."""
_MOST_ROWS = {torch.bfloat16: 64, torch.float32: 32}
"""Of queries or keys in a block. An fp32 product uses no tensor cores, and with more rows it spills registers."""
_NO_WINDOW = 1 << 30
_NO_SCORE = tl.constexpr(-1e30)
"""The peak of a lane that has seen no key. With -inf, subtracting one peak from another would give NaN."""


def attend_in_cache(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    paths: Tensor,
    tiles: Tensor,
    longest_tile: int,
    scale: float,
    window: int | None,
) -> Tensor:
    """Launch the kernels. The last axes of `keys` and `values` must be contiguous, as must `paths` and `tiles`."""
    query = query if query.stride(2) == 1 else query.contiguous()
    queries, heads, key_size = query.shape
    _, kv_heads, value_size = values.shape
    group = heads // kv_heads
    # Blocks are powers of two, so a size such as latent attention's 576 is read in two parts.
    first_part = max(1 << (key_size.bit_length() - 1), _SMALLEST_DOT)
    second_part = _block_size(key_size - first_part) if key_size > first_part else 0
    most_rows = min(_block_size(_BLOCK_BYTES // (first_part * query.element_size())), _MOST_ROWS[query.dtype])
    lanes = min(_block_size(longest_tile * group), most_rows)
    busy_programs = max(len(tiles), queries * group // lanes) * kv_heads
    splits = min(triton.next_power_of_2(triton.cdiv(_WANTED_PROGRAMS, busy_programs)), _MAX_SPLITS)

    out = query.new_empty(queries, heads, value_size)
    parts = out if splits == 1 else query.new_empty(queries, heads, splits, value_size, dtype=torch.float32)
    log_totals = query.new_empty(queries, heads, splits, dtype=torch.float32)
    blocks = triton.cdiv(longest_tile * group, lanes)
    _attend[(len(tiles) * blocks, kv_heads, splits)](
        query,
        keys,
        values,
        paths,
        tiles,
        parts,
        log_totals,
        *query.stride()[:2],
        *keys.stride()[:2],
        *values.stride()[:2],
        paths.stride(0),
        blocks,
        splits,
        window or _NO_WINDOW,
        scale * math.log2(math.e),
        HEADS=heads,
        GROUP=group,
        KEY_SIZE=key_size,
        FIRST_PART=first_part,
        SECOND_PART=second_part,
        VALUE_SIZE=value_size,
        VALUE_BLOCK=_block_size(value_size),
        LANES=lanes,
        KEYS=most_rows,
    )
    if splits > 1:
        sizes = {"SPLITS": splits, "VALUE_SIZE": value_size, "VALUE_BLOCK": _block_size(value_size)}
        _merge[(queries * heads,)](parts, log_totals, out, **sizes)
    return out


def _block_size(count: int) -> int:
    return max(int(triton.next_power_of_2(count)), _SMALLEST_DOT)


@triton.jit(do_not_specialize=["blocks", "splits", "window"])
def _attend(
    query,
    keys,
    values,
    paths,
    tiles,
    parts,
    log_totals,
    query_stride,
    query_head_stride,
    key_stride,
    key_head_stride,
    value_stride,
    value_head_stride,
    path_stride,
    blocks,
    splits,
    window,
    scale,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    FIRST_PART: tl.constexpr,
    SECOND_PART: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """One block of a tile's lanes, under one KV head, over one split of their keys. Logarithms are to base 2."""
    tile = tiles + 4 * (tl.program_id(0) // blocks)
    first_lane = tl.program_id(0) % blocks * LANES
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    count = tl.load(tile + 3).to(tl.int32)
    if first_lane >= count * GROUP:
        return
    path = paths + tl.load(tile + 1) * path_stride
    first_position = tl.load(tile + 2).to(tl.int32)

    lanes = first_lane + tl.arange(0, LANES)
    is_real = lanes < count * GROUP
    rows = tl.load(tile) + lanes // GROUP
    heads = kv_head * GROUP + lanes % GROUP
    positions = first_position + lanes // GROUP
    own_queries = query + rows * query_stride + heads * query_head_stride
    query_first = _load_rows(own_queries, is_real, 0, FIRST_PART, KEY_SIZE)
    if SECOND_PART:
        query_second = _load_rows(own_queries, is_real, FIRST_PART, SECOND_PART, KEY_SIZE)

    begin = tl.maximum(first_position + first_lane // GROUP + 1 - window, 0)
    end = first_position + tl.minimum((first_lane + LANES - 1) // GROUP + 1, count)
    share = tl.cdiv(end - begin, splits * KEYS) * KEYS
    begin += split * share
    end = tl.minimum(end, begin + share)

    peaks = tl.full((LANES,), _NO_SCORE, tl.float32)
    totals = tl.zeros((LANES,), tl.float32)
    mixed = tl.zeros((LANES, VALUE_BLOCK), tl.float32)
    for start in range(begin, end, KEYS):
        at = start + tl.arange(0, KEYS)
        # A node that was never written may hold NaN, so nothing past the end is read.
        inside = at < end
        nodes = tl.load(path + at, inside, other=0).to(tl.int64)
        own_keys = keys + nodes * key_stride + kv_head * key_head_stride
        key_first = _load_rows(own_keys, inside, 0, FIRST_PART, KEY_SIZE)
        scores = tl.dot(query_first, tl.trans(key_first), input_precision="ieee")
        if SECOND_PART:
            key_second = _load_rows(own_keys, inside, FIRST_PART, SECOND_PART, KEY_SIZE)
            scores = tl.dot(query_second, tl.trans(key_second), scores, input_precision="ieee")
        distances = positions[:, None] - at[None, :]
        visible = inside[None, :] & (distances >= 0) & (distances < window)
        scores = tl.where(visible, scores * scale, float("-inf"))

        new_peaks = tl.maximum(peaks, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peaks[:, None])
        shrink = tl.exp2(peaks - new_peaks)
        own_values = values + nodes * value_stride + kv_head * value_head_stride
        value = _load_rows(own_values, inside, 0, VALUE_BLOCK, VALUE_SIZE)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * shrink[:, None], input_precision="ieee")
        totals = totals * shrink + tl.sum(weights, 1)
        peaks = new_peaks

    # The peak itself adds 1, so this changes only the lanes that saw no key.
    totals = tl.maximum(totals, 1.0)
    places = (rows * HEADS + heads) * splits + split
    columns = tl.arange(0, VALUE_BLOCK)
    is_output = is_real[:, None] & (columns[None, :] < VALUE_SIZE)
    tl.store(parts + places[:, None] * VALUE_SIZE + columns[None, :], mixed / totals[:, None], is_output)
    tl.store(log_totals + places, peaks + tl.log2(totals), is_real)


@triton.jit
def _load_rows(rows, wanted, FIRST: tl.constexpr, BLOCK: tl.constexpr, SIZE: tl.constexpr):
    """Load `BLOCK` columns of rows that have `SIZE`, from column `FIRST` on. All else is zero."""
    columns = FIRST + tl.arange(0, BLOCK)
    return tl.load(rows[:, None] + columns[None, :], wanted[:, None] & (columns[None, :] < SIZE), other=0.0)


@triton.jit
def _merge(parts, log_totals, out, SPLITS: tl.constexpr, VALUE_SIZE: tl.constexpr, VALUE_BLOCK: tl.constexpr):
    """Average the splits of one query under one head, each by its share of the softmax's total."""
    lane = tl.program_id(0).to(tl.int64)
    places = lane * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_totals + places)
    weights = tl.exp2(logs - tl.max(logs, 0))
    columns = tl.arange(0, VALUE_BLOCK)
    mixed = tl.load(parts + places[:, None] * VALUE_SIZE + columns[None, :], columns[None, :] < VALUE_SIZE, other=0.0)
    merged = tl.sum(mixed * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + lane * VALUE_SIZE + columns, merged, columns < VALUE_SIZE)
