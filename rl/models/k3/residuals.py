"""Block attention residuals: a layer reads a learnt mix of the embedding and of what the blocks before it wrote."""

from collections.abc import Callable

import torch
from torch import Tensor


def mix(sources: Tensor, query: Tensor, gain: Tensor | None, epsilon: float) -> Tensor:
    """Return a softmax-weighted sum of `sources` [count, ..., width]. Each is scored by its RMSNorm times `query`."""
    if len(sources) == 1:
        return sources[0]
    if gain is not None:
        query = query * gain
    squares = torch.linalg.vector_norm(sources, dim=-1).square() / sources.shape[-1]
    weights = (sources @ query * (squares + epsilon).rsqrt()).softmax(0)
    return (weights[..., None] * sources).sum(0)


def with_written(sources: Tensor, written: Tensor, index: int, per_block: int) -> Tensor:
    """Return `sources` with what layer `index` has written: as a new block's sum, or added to the last."""
    if index % per_block == 0:
        return torch.cat([sources, written[None]])
    return torch.cat([sources[:-1], sources[-1:] + written])


def through_blocks(embedded: Tensor, layers: int, per_block: int, layer: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Run the layers, and return the embedding and each block's sum, for the LM head to mix.

    `layer` takes its index and its sources, and returns what it adds to its block.
    """
    sources = embedded[None]
    for index in range(layers):
        sources = with_written(sources, layer(index, sources), index, per_block)
    return sources
