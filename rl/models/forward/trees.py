"""The nodes of one forward pass, as the layers see them: a learner's micro-batch, or one step of an engine."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from ninefold.harnesses.tokens.picture_tokens import PictureSpan
from ninefold.rl.models.kernels.delta_gates import DeltaGates


class Tree(Protocol):
    """Tokens in a tree, where sequences that start alike share the nodes of their common prefix."""

    @property
    def tokens(self) -> Tensor:
        """Each node's token. A picture's nodes have 0."""

    @property
    def pictures(self) -> Sequence[PictureSpan]:
        """The nodes whose embeddings come from the encoder."""

    @property
    def positions(self) -> Tensor:
        """Each node's position in its sequences."""

    @property
    def routes(self) -> Tensor | None:
        """Experts to use in place of the router's choice, [nodes, layers * experts per token]."""

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None = None
    ) -> Tensor:
        """Attend from each node to itself and its ancestors. Every tensor is [nodes, heads, head_dim].

        With a sliding `window`, a node sees that many positions, its own included.
        """


class HybridTree(Tree, Protocol):
    """A tree that also runs the recurrent and latent layers of a hybrid."""

    def convolve(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        """Run KDA's short causal convolution along each path."""

    def recur(self, layer: int, qkv: Tensor, gates: DeltaGates) -> Tensor:
        """Run the delta rule along each path."""

    def attend_latent(
        self, layer: int, query: Tensor, latent: Tensor, shared_key: Tensor, expand: Tensor, scale: float
    ) -> Tensor:
        """Run latent attention.

        `expand` [heads, key + value, rank] makes keys and values of `latent`. `shared_key` ends every head's key.
        """

    def record_router_scores(self, layer: int, biased_scores: Tensor, top_k: int) -> None:
        """Take note of a router's scores [nodes, experts], for load balancing."""
