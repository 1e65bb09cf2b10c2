"""Gated multi-head latent attention. It has no positional encoding, and caches one latent a token."""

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
        self.q_proj, self.g_proj = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.kv_a_proj_with_mqa = nn.Linear(width, config.kv_lora_rank, bias=False)
        self.kv_a_layernorm = nn.RMSNorm(config.kv_lora_rank, LATENT_EPSILON)
        self.kv_b_proj = nn.Linear(config.kv_lora_rank, 2 * inner, bias=False)
        self.o_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor, attention_mask: Tensor | None = None, cache: Any = None) -> Tensor:
        latents = self.kv_a_layernorm(self.kv_a_proj_with_mqa(x))[:, None]
        if cache is not None:
            latents = cache.update(latents, latents[..., :0], self.index)[0]
        key, value = self._by_head(self.kv_b_proj(latents[:, 0])).chunk(2, -1)
        key_positions = torch.arange(key.shape[2], device=x.device)
        query_positions = key_positions[-x.shape[1] :, None]
        seen = key_positions <= query_positions
        if attention_mask is not None:
            # Padding sees itself, since a query that sees nothing has no softmax.
            seen = seen & (attention_mask.bool()[:, None, None] | (key_positions == query_positions))
        out = nn.functional.scaled_dot_product_attention(self._by_head(self.q_proj(x)), key, value, seen)
        result: Tensor = self.o_proj(self.g_proj(x).sigmoid() * out.transpose(1, 2).flatten(2))
        return result

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)
