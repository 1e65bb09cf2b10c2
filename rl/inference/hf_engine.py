"""The plain path's engine: transformers' own cache, for one batch of equally long contexts at a time."""

import inspect
from collections.abc import Collection
from typing import Any

import torch

from ninefold.rl.inference.device_memory import return_unused_memory
from ninefold.rl.inference.engine import Completion, GenerationRequest, Job, advance
from ninefold.rl.models.forward.hf_model import HFModel
from ninefold.rl.models.policy import Policy

MAX_BATCH = 16


class HFEngine:
    """A `StreamingEngine` for any architecture: it batches only equal lengths, which need no padding and no mask."""

    def __init__(self, policy: Policy, stop_ids: Collection[int]) -> None:
        assert isinstance(policy.network, HFModel)
        self._policy = policy
        self._network = policy.network
        self._model = policy.network.model
        self._stop_ids = stop_ids
        self._options: dict[str, Any] = {"use_cache": True}
        if "logits_to_keep" in inspect.signature(self._model.forward).parameters:
            self._options["logits_to_keep"] = 1
        self._jobs: list[Job] = []
        self._batch: list[Job] = []
        self._cache: Any = None
        self._cached_version = policy.version

    def submit(self, request: GenerationRequest) -> None:
        self._jobs.append(Job(request))

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        policy = self._policy
        if all(job.done for job in self._batch) or self._cached_version != policy.version:
            self._start_batch()
        tokens = [job.tokens if self._cache is None else job.tokens[-1:] for job in self._batch]
        output = self._model(**self._network.inputs(tokens), cache=self._cache, **self._options)
        self._cache = getattr(output, "cache", None)
        # A finished job keeps its row until the batch ends.
        rows = [row for row, job in enumerate(self._batch) if not job.done]
        live = [self._batch[row] for row in rows]
        advance(live, policy.distributions(output.logits[rows, -1]), policy.version, self._stop_ids)
        self._jobs = [job for job in self._jobs if not job.done]
        if self._cache is None:
            # A model that returns no cache reads its whole context at each step.
            self._batch = []
        return [job.completion for job in live if job.done]

    def abort(self) -> list[Completion]:
        unfinished = [job.completion for job in self._jobs]
        self._jobs = []
        self._batch = []
        self._cache = None
        return unfinished

    def release(self) -> None:
        self._batch = []
        self._cache = None
        return_unused_memory(self._policy.device)

    def running(self) -> list[Completion]:
        return [job.completion for job in self._batch if not job.done]

    def cancel(self, id: int) -> None:
        for job in self._jobs:
            job.done = job.request.id == id
        self._jobs = [job for job in self._jobs if not job.done]

    def _start_batch(self) -> None:
        """Take the job with the lowest id, and others of its length."""
        length = len(min(self._jobs, key=lambda job: job.request.id).tokens)
        self._batch = [job for job in self._jobs if len(job.tokens) == length][:MAX_BATCH]
        self._cache = None
        self._cached_version = self._policy.version
