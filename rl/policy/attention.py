"""Attention over token trees, where sequences that start alike share the nodes of their common prefix.

The model sees one flat run of nodes. A layout, which the learner or the engine's cache supplies, says what each sees.
"""

from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AttentionInterface

NAME = "ninefold_trees"


class Layout(Protocol):
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Each of query, key, value and the result is [nodes, heads, width]."""


def attention_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """On a CPU, PyTorch's bf16 attention is slower than its fp32."""
    return torch.promote_types(dtype, torch.float32) if device.type == "cpu" else dtype


def ancestor_mask(
    paths: NDArray[np.bool_], nodes: NDArray[np.int64], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """An additive mask [trees, 1, queries, keys].

    `paths` [trees, queries, keys] marks a sequence through each query and `nodes` [trees, queries] is the query's own
    index. A node is numbered after its parent, so its ancestors are the earlier part of any sequence through it.
    """
    visible = paths & (np.arange(paths.shape[-1]) <= nodes[..., None])
    return torch.where(torch.from_numpy(visible).to(device), 0.0, -torch.inf).to(dtype).unsqueeze(1)


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Query [trees, heads, queries, width] to [trees * queries, heads, width]. No mask means causal."""
    mixed = nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask=mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )
    return mixed.transpose(1, 2).flatten(0, 1)


def _forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, layout: Layout, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    dtype = attention_dtype(query.dtype, query.device)
    flat_query, flat_key, flat_value = (part.squeeze(0).transpose(0, 1).to(dtype) for part in (query, key, value))
    return layout.attend(module.layer_idx, flat_query, flat_key, flat_value, scaling).to(query.dtype)[None], None


AttentionInterface.register(NAME, _forward)
