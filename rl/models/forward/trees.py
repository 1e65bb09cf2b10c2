"""The nodes of one forward pass, as the layers see them: a learner's pack, or a step of the engine's cache."""

from typing import Protocol

from torch import Tensor


class Tree(Protocol):
    tokens: Tensor
    positions: Tensor
    routes: Tensor | None
    """Experts to use in place of the router's choice, [nodes, layers * experts per token]."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Each of query, key, value and the result is [nodes, heads, width]."""


class HybridTree(Tree, Protocol):
    def convolve(self, layer: int, x: Tensor, weight: Tensor) -> Tensor: ...

    def recur(self, layer: int, qkv: Tensor, g: Tensor, beta: Tensor, bounded: bool) -> Tensor: ...

    def attend_latent(
        self, layer: int, query: Tensor, latent: Tensor, shared: Tensor, expand: Tensor, scale: float
    ) -> Tensor:
        """`expand` [heads, key + value, rank] makes keys and values of `latent`. `shared` ends every head's key."""

    def note_scores(self, layer: int, biased: Tensor, count: int) -> None:
        """A router's biased scores [nodes, experts], of which each node takes `count`."""
