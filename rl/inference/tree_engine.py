"""The fast path's engine: continuous batching over a prefix cache. As many requests run as the cache has room for."""

import bisect
from collections.abc import Collection

import torch

from ninefold.harnesses.tokens.routes import join_routes
from ninefold.rl.inference.engine import Completion, GenerationRequest, Job, advance
from ninefold.rl.inference.kv_cache import TreeCache
from ninefold.rl.models.forward.decoder import Decoder
from ninefold.rl.models.forward.hf_tree_model import HFTreeModel
from ninefold.rl.models.policy import Policy

_HEADROOM = 8
"""Tokens that each running request must have room to grow by before another is let in."""


class TreeEngine:
    """A `StreamingEngine` for the fused and general tiers. A step is one forward pass, of prefill and decoding."""

    def __init__(self, policy: Policy, stop_ids: Collection[int], cache: TreeCache, record_routes: bool = False):
        assert isinstance(policy.network, Decoder | HFTreeModel)
        self._policy = policy
        self._network = policy.network
        self._stop_ids = stop_ids
        self._cache = cache
        self._cached_version = policy.version
        self._record_routes = record_routes
        self._waiting: list[Job] = []
        self._running: dict[Job, int] = {}
        """Each with its sequence in the cache."""

    def submit(self, request: GenerationRequest) -> None:
        self._enqueue(Job(request))

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        policy = self._policy
        cache = self._cache
        if self._cached_version != policy.version:
            self._drop_cache()
        # Each running job needs one more node. If there is no room, the last in priority goes back to the queue.
        while cache.room < len(self._running):
            self._enqueue(self._release(max(self._running, key=_priority)))
        tips = [cache.extend(sequence, job.tokens[-1:]) for job, sequence in self._running.items()]
        tips += self._admit()
        # Jobs with equal contexts end in one node, whose logits are computed once.
        nodes, rows = cache.plan(tips).unique(return_inverse=True)
        features, routes = self._network.run(cache, nodes)
        if self._record_routes:
            cache.record_experts(torch.cat(routes, 1))
        jobs = list(self._running)
        advance(jobs, policy.distributions(features).index_select(0, rows), policy.version, self._stop_ids)
        return [self._release(job).completion for job in jobs if job.done]

    def abort(self) -> list[Completion]:
        self._drop_cache()
        unfinished = [job.completion for job in self._waiting]
        self._waiting = []
        return unfinished

    def running(self) -> list[Completion]:
        return [job.completion for job in self._running]

    def cancel(self, id: int) -> None:
        self._waiting = [job for job in self._waiting if job.request.id != id]
        for job in [job for job in self._running if job.request.id == id]:
            self._release(job)

    def _admit(self) -> list[int]:
        """Start waiting requests while the cache, and this step's forward pass, have room. Returns their last nodes."""
        cache = self._cache
        tips: list[int] = []
        for job in self._waiting:
            if cache.full or max(cache.pending, len(self._running)) >= self._policy.spec.micro_batch_tokens:
                break
            sequence, cached = cache.open(job.tokens)
            if len(job.tokens) - cached + _HEADROOM * len(self._running) > cache.room:
                cache.close(sequence)
                if not self._running:
                    raise MemoryError(f"a context of {len(job.tokens)} tokens does not fit in rollout.cache_megabytes")
                break
            self._running[job] = sequence
            tips.append(cache.extend(sequence, job.tokens[cached:]))
        del self._waiting[: len(tips)]
        return tips

    def _release(self, job: Job) -> Job:
        """Stop running a job, and close its sequence in the cache."""
        sequence = self._running.pop(job)
        if self._record_routes:
            routes = job.completion.routes
            job.completion.routes = join_routes(routes, self._cache.experts(sequence, job.request.routed + len(routes)))
        self._cache.close(sequence)
        return job

    def _enqueue(self, job: Job) -> None:
        bisect.insort(self._waiting, job, key=_priority)

    def _drop_cache(self) -> None:
        for job in list(self._running):
            self._enqueue(self._release(job))
        self._cache.clear()
        self._cached_version = self._policy.version


def _priority(job: Job) -> int:
    return job.request.id
