"""One KDA layer, from 1k to 16k tokens: the size of its cache in decoding, and the time of a training pass."""

import functools
import json
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ninefold.rl.models.hardware import keep_freed_memory
from ninefold.rl.models.k3.configuration import K3MiniConfig
from ninefold.rl.models.k3.modeling import K3MiniForCausalLM

WIDTH = 256
SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 64, "kv_lora_rank": 64}
SMALL = {
    "vocab_size": 64,
    "num_experts": 4,
    "moe_latent_size": 32,
    "moe_intermediate_size": 32,
    "intermediate_size": 32,
}


def kilobytes(*tensors: Tensor) -> float:
    """Return the memory that the tensors keep alive."""
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors) / 1024


def seconds(layer: Callable[[Tensor], Tensor], x: Tensor) -> float:
    """Time one forward and backward pass."""
    start = time.perf_counter()
    layer(x.requires_grad_()).sum().backward()
    return time.perf_counter() - start


def main() -> None:
    """Print a line of JSON for each length."""
    keep_freed_memory()
    sizes: dict[str, Any] = SIZES | SMALL | {"q_lora_rank": 64, "qk_rope_head_dim": 0}
    config = K3MiniConfig(**sizes)
    kda, mla = (layer.self_attn for layer in K3MiniForCausalLM(config).model.layers)
    cache = DynamicCache(config=config)
    read = 0
    for length in (1024, 2048, 4096, 8192, 16384):
        with torch.no_grad():
            while read < length:
                for x in torch.randn(1, 512, WIDTH).split([511, 1], 1):
                    kda(x, cache=cache)
                    mla(x, cache=cache)
                read += 512
        layers: Any = cache.layers
        first, second = layers
        best = min(map(functools.partial(seconds, kda), torch.randn(3, 1, length, WIDTH)))
        caches = {
            "kda_cache_kb": kilobytes(first.recurrent_states[0], first.conv_states[0]),
            "mla_cache_kb": kilobytes(second.keys, second.values),
        }
        print(json.dumps({"tokens": length, **caches, "training_us_per_token": round(1e6 * best / length)}))


if __name__ == "__main__":
    main()
