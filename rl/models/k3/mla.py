"""Gated multi-head latent attention. It has no positional encoding, and caches a latent and a shared key a token."""

from typing import Any

import torch
from torch import Tensor, nn

from .configuration import K3MiniConfig

LATENT_EPSILON = 1e-6


class LatentAttention(nn.Module):
    """An MLA layer, with a sigmoid gate on its output."""

    def __init__(self, config: K3MiniConfig, index: int) -> None:
        super().__init__()
        width = config.hidden_size
        inner = config.num_attention_heads * config.head_dim
        self.index = index
        self.heads = config.num_attention_heads
        self.rank = config.kv_lora_rank
        query_width = self.heads * (config.head_dim + config.qk_rope_head_dim)
        self.has_low_rank_queries = config.q_lora_rank is not None
        if config.q_lora_rank is None:
            self.q_proj = nn.Linear(width, query_width, bias=False)
        else:
            self.q_a_proj = nn.Linear(width, config.q_lora_rank, bias=False)
            self.q_a_layernorm = nn.RMSNorm(config.q_lora_rank, LATENT_EPSILON)
            self.q_b_proj = nn.Linear(config.q_lora_rank, query_width, bias=False)
        self.g_proj = nn.Linear(width, inner, bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(width, self.rank + config.qk_rope_head_dim, bias=False)
        self.kv_a_layernorm = nn.RMSNorm(config.kv_lora_rank, LATENT_EPSILON)
        self.kv_b_proj = nn.Linear(config.kv_lora_rank, 2 * inner, bias=False)
        self.o_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor, attention_mask: Tensor | None = None, cache: Any = None) -> Tensor:
        compressed = self.kv_a_proj_with_mqa(x)[:, None]
        latents = self.kv_a_layernorm(compressed[..., : self.rank])
        shared_key = compressed[..., self.rank :]
        if cache is not None:
            latents, shared_key = cache.update(latents, shared_key, self.index)
        key, value = self._by_head(self.kv_b_proj(latents[:, 0])).chunk(2, -1)
        key = torch.cat([key, shared_key.expand(-1, self.heads, -1, -1)], -1)
        query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) if self.has_low_rank_queries else self.q_proj(x)
        key_positions = torch.arange(key.shape[2], device=x.device)
        query_positions = key_positions[-x.shape[1] :, None]
        seen = key_positions <= query_positions
        if attention_mask is not None:
            # Padding sees itself, since a query that sees nothing has no softmax.
            seen = seen & (attention_mask.bool()[:, None, None] | (key_positions == query_positions))
        out = nn.functional.scaled_dot_product_attention(self._by_head(query), key, value, seen)
        result: Tensor = self.o_proj(self.g_proj(x).sigmoid() * out.transpose(1, 2).flatten(2))
        return result

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)
