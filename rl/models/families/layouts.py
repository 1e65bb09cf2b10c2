"""Kinds of attention, as the engine and the optimiser see them: what is cached, and where each head's rows are."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ninefold.rl.models.forward.decoder import head_dim
from ninefold.rl.models.k3.configuration import KDA


class TokenShape(NamedTuple):
    """What one attention layer caches for a token."""

    tensors: int
    """2 for a key and a value, or 1 for a latent."""
    heads: int
    head_dim: int


@dataclass(frozen=True)
class RecurrentLayers:
    """The layers that cache a state for a whole prefix, and that state's sizes."""

    indices: list[int]
    heads: int
    head_dim: int
    conv_kernel: int


class AttentionLayout(ABC):
    """Describes a model's attention layers. `ninefold.rl.inference` builds a cache from it."""

    def __init__(self, config: Any) -> None:
        self.config = config

    @abstractmethod
    def token_shapes(self) -> dict[int, TokenShape]:
        """Return what is cached for each token, by layer."""

    def recurrent_layers(self) -> RecurrentLayers | None:
        """Return the recurrent layers, if there are any."""
        return None

    @abstractmethod
    def head_rows(self, layer: int, projection: str) -> int:
        """Return how many rows of a projection (q, k, v, q_b or kv_b) belong to one head."""

    @abstractmethod
    def clip_factors(self, shrink: Tensor, has_qk_norm: bool) -> dict[str, Tensor]:
        """Return factors for the rows of attention's modules, which multiply its logits by `shrink` [heads, 1]."""


class GroupedQueryLayout(AttentionLayout):
    """Ordinary attention, in which several query heads may share a key and a value."""

    def token_shapes(self) -> dict[int, TokenShape]:
        config = self.config
        kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        return dict.fromkeys(range(config.num_hidden_layers), TokenShape(2, kv_heads, head_dim(config)))

    def head_rows(self, layer: int, projection: str) -> int:
        return head_dim(self.config)

    def clip_factors(self, shrink: Tensor, has_qk_norm: bool) -> dict[str, Tensor]:
        config = self.config
        root = shrink.sqrt()
        if has_qk_norm:
            # The norms would undo any scaling before them, and their gains serve every head.
            return dict.fromkeys(("q_norm", "k_norm"), root.min().expand(head_dim(config)))
        if config.num_key_value_heads < config.num_attention_heads:
            return {"q_proj": shrink.expand(-1, head_dim(config))}
        return dict.fromkeys(("q_proj", "k_proj"), root.expand(-1, head_dim(config)))


class LatentLayout(AttentionLayout):
    """Multi-head latent attention (MLA), which makes every head's key and value from one cached latent."""

    def token_shapes(self) -> dict[int, TokenShape]:
        config = self.config
        latent = TokenShape(1, 1, config.kv_lora_rank + config.qk_rope_head_dim)
        return dict.fromkeys(range(config.num_hidden_layers), latent)

    def head_rows(self, layer: int, projection: str) -> int:
        key = self.config.qk_nope_head_dim
        value = self.config.v_head_dim
        if projection == "kv_b":
            return int(key if key == value else key + value)
        return int(key + self.config.qk_rope_head_dim)

    def clip_factors(self, shrink: Tensor, has_qk_norm: bool) -> dict[str, Tensor]:
        config = self.config
        # The part of the key that all heads share is left alone, and the query takes all of its factor.
        per_head = shrink.sqrt().expand(-1, config.qk_nope_head_dim)
        query = "q_b_proj" if config.q_lora_rank else "q_proj"
        return {
            query: torch.cat([per_head, shrink.expand(-1, config.qk_rope_head_dim)], 1),
            "kv_b_proj": torch.cat([per_head, torch.ones_like(shrink).expand(-1, config.v_head_dim)], 1),
        }


class HybridLayout(LatentLayout):
    """Latent attention in some layers, and Kimi Delta Attention (KDA), which is recurrent, in the others."""

    def token_shapes(self) -> dict[int, TokenShape]:
        kinds = self.config.layer_types
        return {layer: shape for layer, shape in super().token_shapes().items() if kinds[layer] != KDA}

    def recurrent_layers(self) -> RecurrentLayers:
        config = self.config
        indices = [layer for layer, kind in enumerate(config.layer_types) if kind == KDA]
        return RecurrentLayers(indices, config.linear_num_heads, config.linear_head_dim, config.linear_conv_kernel_dim)

    def head_rows(self, layer: int, projection: str) -> int:
        if self.config.layer_types[layer] == KDA:
            return int(self.config.linear_head_dim)
        return super().head_rows(layer, projection)
