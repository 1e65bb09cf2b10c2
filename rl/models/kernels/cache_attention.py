"""The engine's attention on a GPU, for decoding and prefill. It reads the KV cache in place, through a path table."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from ninefold.rl.models.kernels.attention import Runs, attend, spanned
from ninefold.rl.models.kernels.gpu.ops import triton_op


def cut_into_tiles(runs: NDArray[np.int64], longest: int) -> NDArray[np.int64]:
    """Cut runs of (sequence, first position, count) into tiles of (first query, and the same three)."""
    sequences, first_positions, counts = runs.T
    pieces = -(-counts // longest)
    run = np.arange(len(runs)).repeat(pieces)
    offsets = spanned(np.zeros_like(pieces), pieces) * longest
    sizes = np.minimum(counts[run] - offsets, longest)
    return np.stack([sizes.cumsum() - sizes, sequences[run], first_positions[run] + offsets, sizes], 1)


def _empty_output(query: Tensor, keys: Tensor, values: Tensor, *_: object) -> Tensor:
    return query.new_empty(*query.shape[:2], values.shape[2])


@triton_op("cache_attention", "attend_in_cache", _empty_output)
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
    """Attend from each query to the keys on its path, as `attend` does. It has no gradient.

    `keys` and `values` are the whole cache, [nodes, KV heads, size], and values may be the narrower. `paths` is
    [sequences, positions]. `tiles` come from `cut_into_tiles`, and must cover every query. Empty ones are skipped.
    """
    _, sequences, first_positions, counts = tiles.numpy().T
    runs = Runs(paths.long().numpy(), sequences, first_positions, counts, query.device)
    widened = nn.functional.pad(values, (0, keys.shape[2] - values.shape[2]))
    return attend(query, keys, widened, runs, scale, window)[..., : values.shape[2]].contiguous()
