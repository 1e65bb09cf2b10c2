"""Block attention residuals: a layer reads a learnt mix of the embedding and of what the blocks before it wrote."""

from collections.abc import Callable

import torch
from torch import Tensor


def mix(sources: Tensor, query: Tensor, epsilon: float) -> Tensor:
    """Return a softmax-weighted sum of `sources` [count, ..., width], scored against `query`."""
    if len(sources) == 1:
        return sources[0]
    squares = torch.linalg.vector_norm(sources, dim=-1).square() / sources.shape[-1]
    weights = (sources @ query * (squares + epsilon).rsqrt()).softmax(0)
    return (weights[..., None] * sources).sum(0)


def through_blocks(embedded: Tensor, layers: int, per_block: int, layer: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Run the layers, and return the embedding and each block's sum, for the LM head to mix.

    `layer` takes its index and its sources, and returns what it adds to its block.
    """
    sources = [embedded]
    for index in range(layers):
        written = layer(index, torch.stack(sources))
        if index % per_block == 0:
            sources.append(written)
        else:
            sources[-1] = sources[-1] + written
    return torch.stack(sources)
