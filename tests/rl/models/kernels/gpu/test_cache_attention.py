from typing import NamedTuple

import numpy as np
import pytest
import torch

from ninefold.rl.models.kernels.cache_attention import attend_in_cache, cut_into_tiles
from support.triton_kernels import compiled_for_h100, interpreted

kernels = pytest.importorskip("ninefold.rl.models.kernels.gpu.cache_attention", exc_type=ImportError)


class Case(NamedTuple):
    runs: list[tuple[int, int, int]]
    """Each is (sequence, first position, count)."""
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    window: int | None = None
    programs: int = 1
    """How many are taken to fill the GPU, which decides how contexts are split."""
    dtype: torch.dtype = torch.float32


CASES = {
    "decoding": Case([(2, 0, 1), (0, 69, 1)], 6, 2, 16, 16),
    "decoding, split": Case([(1, 140, 1), (0, 3, 1)], 2, 1, 32, 32, programs=12),
    "decoding, split, in a window": Case([(1, 140, 1), (0, 3, 1)], 2, 1, 16, 16, window=70, programs=4),
    "prefill beside decoding": Case([(0, 20, 1), (1, 5, 70)], 3, 1, 16, 16),
    "prefill, split, in a window": Case([(1, 60, 40)], 2, 2, 8, 8, window=50, programs=8),
    "latent": Case([(1, 66, 2)], 4, 1, 40, 24, programs=4),
    "bf16": Case([(0, 70, 1)], 4, 2, 16, 16, programs=8, dtype=torch.bfloat16),
}


def arguments(case, device="cpu"):
    """Paths are scattered over a cache whose other nodes hold NaN. The query is a view, and the last tile is empty."""
    torch.manual_seed(0)
    paths = torch.randperm(3 * 150, dtype=torch.int32).view(3, 150)
    cache = torch.full((2, paths.numel(), case.kv_heads, case.key_size), torch.nan, dtype=case.dtype)
    for sequence, first, count in case.runs:
        cache[:, paths[sequence, : first + count]] = torch.randn(2, first + count, *cache.shape[2:], dtype=case.dtype)
    tiles = torch.from_numpy(np.pad(cut_into_tiles(np.array(case.runs), 64), [(0, 1), (0, 0)]))
    counts = tiles[:, -1]
    query = torch.randn(int(counts.sum()), case.heads + 1, case.key_size, dtype=case.dtype).to(device)[:, 1:]
    keys, values = cache.to(device)
    tensors = (query, keys, values[..., : case.value_size], paths.to(device), tiles.to(device))
    return (*tensors, int(counts.max()), 0.3, case.window)


def assert_close(actual, case):
    tolerance = 1e-5 if case.dtype == torch.float32 else 1e-2
    torch.testing.assert_close(actual.cpu(), attend_in_cache(*arguments(case)), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", CASES)
def test_the_kernel_equals_its_twin(name, monkeypatch):
    case = CASES[name]
    monkeypatch.setattr(kernels, "_WANTED_PROGRAMS", case.programs)
    with interpreted():
        actual = kernels.attend_in_cache(*arguments(case))
    assert_close(actual, case)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("programs", [1, 512])
@pytest.mark.parametrize("name", [*CASES, "wide"])
def test_the_kernel_equals_its_twin_on_cuda(name, programs, monkeypatch):
    case = CASES.get(name, Case([(0, 140, 1), (1, 9, 130)], 32, 8, 128, 128, dtype=torch.bfloat16))
    monkeypatch.setattr(kernels, "_WANTED_PROGRAMS", programs)
    assert_close(attend_in_cache(*arguments(case, "cuda")), case)


def test_tiles_cover_each_run_in_order():
    tiles = cut_into_tiles(np.array([(3, 9, 1), (0, 10, 130), (1, 0, 64)]), 64)
    assert tiles.tolist() == [[0, 3, 9, 1], [1, 0, 10, 64], [65, 0, 74, 64], [129, 0, 138, 2], [131, 1, 0, 64]]


@pytest.mark.parametrize(
    ("tiles", "tile_queries", "heads", "kv_heads", "key_size", "value_size", "dtype"),
    [
        (32, 1, 32, 8, 128, 128, torch.bfloat16),
        (32, 16, 32, 8, 128, 128, torch.bfloat16),
        (64, 64, 32, 8, 128, 128, torch.bfloat16),
        (4, 1, 32, 1, 576, 512, torch.bfloat16),
        (2, 64, 32, 1, 576, 512, torch.float32),
        (4, 64, 8, 4, 256, 256, torch.bfloat16),
        (4, 64, 9, 3, 64, 64, torch.float32),
    ],
)
def test_the_kernels_compile_at_real_sizes(tiles, tile_queries, heads, kv_heads, key_size, value_size, dtype, request):
    if (tiles, tile_queries) != (32, 1):
        request.getfixturevalue("long_trial")
    with torch.device("meta"), compiled_for_h100() as compiled:
        query = torch.empty(tiles * tile_queries, heads, key_size, dtype=dtype)
        keys = torch.empty(150_000, kv_heads, key_size, dtype=dtype)
        paths = torch.empty(64, 32768, dtype=torch.int32)
        table = torch.empty(tiles, 4, dtype=torch.int64)
        kernels.attend_in_cache(query, keys, keys[..., :value_size], paths, table, tile_queries, 0.1, None)
    # A long prefill fills the GPU with no splits to merge.
    assert [kernel.name for kernel in compiled] == (["_attend"] if tiles == 64 else ["_attend", "_merge"])
    # The smallest GPUs with bf16 have 99 KiB for a program.
    assert compiled[0].metadata.shared <= (99 if dtype == torch.bfloat16 else 227) * 1024
