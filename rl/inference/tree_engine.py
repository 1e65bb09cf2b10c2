"""The fast path's engine: continuous batching over a prefix cache. As many requests run as the cache has room for."""

import bisect
import functools
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ninefold.harnesses.tokens.routes import join_routes
from ninefold.rl.inference.cuda_graphs import CudaGraphs, Outputs
from ninefold.rl.inference.device_memory import return_unused_memory, upload
from ninefold.rl.inference.engine import Completion, GenerationRequest, Job, advance
from ninefold.rl.inference.kv_cache import TreeCache
from ninefold.rl.models.forward.decoder import Decoder
from ninefold.rl.models.forward.hf_tree_model import HFTreeModel
from ninefold.rl.models.policy import Policy

_HEADROOM = 8
"""Tokens that each running request must have room to grow by before another is let in."""


@dataclass
class _Step:
    """What the forward passes of one step have left to do, and have given so far."""

    tips: list[int]
    """The last nodes of the jobs that the next pass completes."""
    features: list[Tensor] = field(default_factory=list)
    """Each pass's last hidden states."""
    rows: list[int] = field(default_factory=list)
    """Each job's row among all of those."""
    experts: list[tuple[list[int], Tensor]] = field(default_factory=list)
    """Each pass's nodes, and the experts that they chose, which may still be on their way to the host."""


class TreeEngine:
    """A `StreamingEngine` for the fused and general tiers.

    A step samples one token for each running request. It is one forward pass, of prefill and decoding together,
    and more only where a context does not fit in that pass's `micro_batch_tokens`.
    """

    def __init__(
        self,
        policy: Policy,
        stop_ids: Collection[int],
        cache: TreeCache,
        record_routes: bool = False,
        graphs: CudaGraphs | None = None,
    ) -> None:
        assert isinstance(policy.network, Decoder | HFTreeModel)
        self._policy = policy
        self._network = policy.network
        self._stop_ids = stop_ids
        self._cache = cache
        self._cached_version = policy.version
        self._record_routes = record_routes
        self._graphs = graphs
        self._waiting: list[Job] = []
        self._running: dict[Job, int] = {}
        """Each with its sequence in the cache."""
        self._blocked: Job | None = None
        """A job that did not fit, and will not until another stops. Trying it again would walk its whole context."""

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
            self._enqueue(self._stop(max(self._running, key=_priority)))
        step = _Step([cache.extend(sequence, job.tokens[-1:]) for job, sequence in self._running.items()])
        self._admit(step)
        self._run_pass(step)

        jobs = list(self._running)
        advance(jobs, self._distributions(step), policy.version, self._stop_ids)
        # Sampling has waited for the device, so the experts have arrived.
        for nodes, chosen in step.experts:
            cache.record_experts(nodes, chosen.numpy())
        return [self._stop(job).completion for job in jobs if job.done]

    def abort(self) -> list[Completion]:
        self._drop_cache()
        unfinished = [job.completion for job in self._waiting]
        self._waiting = []
        return unfinished

    def release(self) -> None:
        self._drop_cache()
        if self._graphs:
            self._graphs.clear()
        self._cache.release()
        return_unused_memory(self._policy.device)

    def running(self) -> list[Completion]:
        return [job.completion for job in self._running]

    def cancel(self, id: int) -> None:
        self._waiting = [job for job in self._waiting if job.request.id != id]
        for job in [job for job in self._running if job.request.id == id]:
            self._stop(job)

    def _admit(self, step: _Step) -> None:
        """Start waiting requests while the cache, and this step's first forward pass, have room."""
        cache = self._cache
        limit = self._policy.spec.micro_batch_tokens
        started: list[Job] = []
        for job in self._waiting:
            if job is self._blocked or cache.full or len(self._running) >= limit:
                break
            # The rest of a group add no nodes. A step later, a hybrid would have to compute some of them again.
            same_context = bool(started) and job.tokens == started[-1].tokens and self._policy.spec.share_prefixes
            if (step.features or cache.pending >= limit) and not same_context:
                break
            sequence, cached = cache.open(job.tokens)
            if len(job.tokens) - cached + _HEADROOM * len(self._running) > cache.room:
                cache.close(sequence)
                if not self._running:
                    raise MemoryError(f"a context of {len(job.tokens)} tokens does not fit in rollout.cache_megabytes")
                # Jobs that start in this step may save recurrent states that make this one cheaper.
                self._blocked = None if started else job
                break
            self._running[job] = sequence
            started.append(job)
            if same_context:
                step.tips.append(cache.extend(sequence, job.tokens[cached:]))
            else:
                self._prefill(step, sequence, job.tokens[cached:])
        del self._waiting[: len(started)]

    def _prefill(self, step: _Step, sequence: int, tokens: list[int]) -> None:
        """Add tokens to a sequence, and run a pass whenever one is full. The last chunk is left pending."""
        cache = self._cache
        limit = self._policy.spec.micro_batch_tokens
        start = 0
        while cache.pending + len(tokens) - start > limit:
            end = start + limit - cache.pending
            cache.extend(sequence, tokens[start:end])
            self._run_pass(step)
            # A graph's output lasts only until the next graph runs.
            step.features[-1] = step.features[-1].clone()
            start = end
        step.tips.append(cache.extend(sequence, tokens[start:]))

    def _run_pass(self, step: _Step) -> None:
        """Compute the pending nodes, and add the results to `step`."""
        plan = self._cache.plan(step.tips)
        forward = functools.partial(self._forward, plan.at)
        # The encoder's shapes follow the pictures, so no graph can hold it.
        if plan.shape.static and self._graphs and not self._cache.pictures:
            addresses = (self._policy.flat.data_ptr(), self._cache.path_table_shape)
            features, *chosen = self._graphs.run(forward, plan.shape, addresses)
        else:
            features, *chosen = forward()
        earlier_rows = sum(map(len, step.features))
        step.rows += [earlier_rows + row for row in plan.tips]
        step.features.append(features)
        step.tips = []
        if chosen:
            step.experts.append((plan.nodes, chosen[0].to("cpu", non_blocking=True)))

    def _forward(self, at: Tensor) -> Outputs:
        """Return the last hidden states of the rows `at`, and with routing replay the experts of every row."""
        features, routes = self._network.run(self._cache, at)
        return (features, torch.cat(routes, 1).short()) if self._record_routes else (features,)

    def _distributions(self, step: _Step) -> Tensor:
        """Return each running job's log-probabilities."""
        features = torch.cat(step.features) if len(step.features) > 1 else step.features[0]
        if len(features) > 2 * len(step.rows):
            # A static pass with prefill returns every row, and few of them need logits.
            return self._policy.distributions(features.index_select(0, upload(np.array(step.rows), features.device)))
        logprobs = self._policy.distributions(features)
        if step.rows == list(range(len(step.rows))):
            return logprobs[: len(step.rows)]
        return logprobs.index_select(0, upload(np.array(step.rows), logprobs.device))

    def _stop(self, job: Job) -> Job:
        """Stop running a job, and close its sequence in the cache."""
        sequence = self._running.pop(job)
        if self._record_routes:
            routes = job.completion.routes
            job.completion.routes = join_routes(routes, self._cache.experts(sequence, job.request.routed + len(routes)))
        self._cache.close(sequence)
        self._blocked = None
        return job

    def _enqueue(self, job: Job) -> None:
        bisect.insort(self._waiting, job, key=_priority)

    def _drop_cache(self) -> None:
        for job in list(self._running):
            self._enqueue(self._stop(job))
        self._cache.clear()
        self._cached_version = self._policy.version


def _priority(job: Job) -> int:
    return job.request.id
