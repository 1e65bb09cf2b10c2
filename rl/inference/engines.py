"""Builds the engine that a policy needs, with the cache that its family describes."""

import math
from collections.abc import Collection
from typing import NamedTuple

from ninefold.rl.inference.cuda_graphs import CudaGraphs
from ninefold.rl.inference.engine import StreamingEngine
from ninefold.rl.inference.hf_engine import HFEngine
from ninefold.rl.inference.hybrid_cache import HybridCache, state_bytes
from ninefold.rl.inference.kv_cache import TreeCache
from ninefold.rl.inference.tree_engine import TreeEngine
from ninefold.rl.models.families.registry import attention_layout
from ninefold.rl.models.hardware import PRECISIONS
from ninefold.rl.models.policy import Policy, PolicySpec

_GRAPH_DEVICES = ("cuda",)


class CacheSize(NamedTuple):
    """How much an engine's cache holds."""

    tokens: int
    states: int
    """Recurrent states. Only a hybrid has any use for them."""


def cache_size(spec: PolicySpec, megabytes: float) -> CacheSize:
    """Return what fits in this much memory. A hybrid gives half of it to tokens and half to states."""
    layout = attention_layout(spec.config)
    dtype = PRECISIONS[spec.precision]
    token_bytes = sum(map(math.prod, layout.token_shapes().values())) * dtype.itemsize
    recurrent = layout.recurrent_layers()
    if recurrent is None:
        return CacheSize(int(megabytes * 2**20 // token_bytes), 1)
    half = megabytes * 2**19
    return CacheSize(int(half // max(token_bytes, 1)), int(half // max(state_bytes(recurrent, dtype), 1)))


def build_engine(
    policy: Policy,
    stop_ids: Collection[int],
    cache_megabytes: float | CacheSize,
    record_routes: bool = False,
    cuda_graphs: bool = True,
) -> StreamingEngine:
    """Return an engine that samples from `policy`. It takes no memory for its cache until its first step.

    The cache's size is in megabytes, or an exact `CacheSize`. On the plain path, transformers sizes its own cache.
    """
    spec = policy.spec
    if spec.tier == "plain":
        return HFEngine(policy, stop_ids)
    size = cache_megabytes if isinstance(cache_megabytes, CacheSize) else cache_size(spec, cache_megabytes)
    if attention_layout(spec.config).recurrent_layers():
        cache: TreeCache = HybridCache(spec, size.tokens, size.states)
    else:
        cache = TreeCache(spec, size.tokens)
    graphs = CudaGraphs() if cuda_graphs and policy.device.type in _GRAPH_DEVICES else None
    return TreeEngine(policy, stop_ids, cache, record_routes, graphs)
