"""Builds the engine that a policy needs, with its KV cache."""

from collections.abc import Collection

from ninefold.rl.inference.engine import Engine
from ninefold.rl.inference.hf_engine import HFEngine
from ninefold.rl.inference.hybrid_cache import HybridCache, hybrid_capacity
from ninefold.rl.inference.kv_cache import TreeCache, capacity
from ninefold.rl.inference.tree_engine import TreeEngine
from ninefold.rl.models.forward.decoder import is_hybrid
from ninefold.rl.models.policy import Policy


def build_engine(
    policy: Policy, stop_ids: Collection[int], cache_megabytes: float, record_routes: bool = False
) -> Engine:
    """Return an engine that samples from `policy`. On the plain path, transformers sizes its own cache."""
    spec = policy.spec
    if not spec.fast_path:
        return HFEngine(policy, stop_ids)
    if is_hybrid(spec.config):
        cache: TreeCache = HybridCache(spec, *hybrid_capacity(spec, cache_megabytes))
    else:
        cache = TreeCache(spec, capacity(spec, cache_megabytes))
    return TreeEngine(policy, stop_ids, cache, record_routes)
