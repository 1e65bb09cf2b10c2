"""What an optimiser does head by head: Muon's blocks, and QK-Clip. The model's family says where the heads are."""

import re
from collections.abc import Container
from typing import Any

from torch import Tensor

from ninefold.rl.models.families.registry import attention_layout
from ninefold.rl.models.vision.config import is_in_encoder


def head_rows(config: Any, name: str) -> int | None:
    """Return how many of a weight's rows are one head's, or None unless it makes queries, keys or values."""
    match = re.search(r"\.layers\.(\d+)\.self_attn\.([qkv]|q_b|kv_b)_proj\.weight$", name)
    if not match or is_in_encoder(name):
        return None
    return attention_layout(config).head_rows(int(match[1]), match[2])


def clip_factors(config: Any, names: Container[str], layer: int, shrink: Tensor) -> dict[str, Tensor]:
    """Return factors for the rows of some weights, which multiply each head's logits by its entry in `shrink`."""
    prefix = f"model.layers.{layer}.self_attn"
    has_qk_norm = f"{prefix}.q_norm.weight" in names
    factors = {}
    for module, rows in attention_layout(config).clip_factors(shrink[:, None], has_qk_norm).items():
        for name in (f"{prefix}.{module}.weight", f"{prefix}.{module}.bias"):
            if name in names:
                factors[name] = rows.flatten()
    return factors
