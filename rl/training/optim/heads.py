"""What an optimiser does head by head: Muon's blocks, and QK-Clip."""

import re
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from ninefold.rl.models.forward.decoder import head_width, is_hybrid
from ninefold.rl.models.k3.configuration import KDA


def head_rows(config: Any, name: str) -> int | None:
    """If the weight makes queries, keys or values, how many of its rows are one head's."""
    if not (match := re.search(r"\.layers\.(\d+)\.self_attn\.([qkv]|q_b|kv_b)_proj\.weight$", name)):
        return None
    if not hasattr(config, "kv_lora_rank"):
        return head_width(config)
    if is_hybrid(config) and config.layer_types[int(match[1])] == KDA:
        return int(config.linear_head_dim)
    key, value = config.qk_nope_head_dim, config.v_head_dim
    if match[2] == "kv_b":
        return int(key if key == value else key + value)
    return int(key + config.qk_rope_head_dim)


def clip_factors(config: Any, names: Container[str], layer: int, shrink: Tensor) -> dict[str, Tensor]:
    """Factors for the rows of some weights, which multiply each head's logits by its entry in `shrink`."""
    prefix, whole, half = f"model.layers.{layer}.self_attn", shrink[:, None], shrink[:, None].sqrt()
    if is_hybrid(config):
        # The part of the key that all heads share is left alone, and the query takes all of its factor.
        own = half.expand(-1, config.qk_nope_head_dim)
        factors = {
            "q_proj": torch.cat([own, whole.expand(-1, config.qk_rope_head_dim)], 1),
            "kv_b_proj": torch.cat([own, torch.ones_like(whole).expand(-1, config.v_head_dim)], 1),
        }
    elif f"{prefix}.q_norm.weight" in names:
        # The norms would undo any scaling before them, and their gains serve every head.
        factors = dict.fromkeys(("q_norm", "k_norm"), half.min().expand(head_width(config)))
    elif config.num_key_value_heads < config.num_attention_heads:
        factors = {"q_proj": whole.expand(-1, head_width(config))}
    else:
        factors = dict.fromkeys(("q_proj", "k_proj"), half.expand(-1, head_width(config)))
    found = {f"{prefix}.{part}.{kind}": rows.flatten() for part, rows in factors.items() for kind in ("weight", "bias")}
    return {name: rows for name, rows in found.items() if name in names}
