"""Block attention residuals: a layer reads a learnt mix of the embedding and of what the blocks before it wrote."""

from collections.abc import Callable

import torch
from torch import Tensor


def mix(sources: Tensor, query: Tensor, epsilon: float) -> Tensor:
    """sources is [count, ..., width]."""
    if len(sources) == 1:
        return sources[0]
    squares = torch.linalg.vector_norm(sources, dim=-1).square() / sources.shape[-1]
    weights = (sources @ query * (squares + epsilon).rsqrt()).softmax(0)
    return (weights[..., None] * sources).sum(0)


def through_blocks(embedded: Tensor, layers: int, per_block: int, layer: Callable[[int, Tensor], Tensor]) -> Tensor:
    """`layer` takes its number and its sources, and returns what it writes. Returns the head's sources."""
    sources = [embedded]
    for index in range(layers):
        written = layer(index, torch.stack(sources))
        sources.append(sources.pop() + written if index % per_block else written)
    return torch.stack(sources)
