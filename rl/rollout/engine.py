"""Engines turn token ids into sampled token ids, one step at a time, for many sequences at once."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ninefold.rl.policy.model import Policy
from ninefold.rl.rollout.cache import Cursor, TreeCache


@dataclass(frozen=True)
class Request:
    id: int
    group: int
    """Requests of one group share what their contexts have in common."""
    context: Sequence[int]
    max_tokens: int
    seed: int
    temperature: float


@dataclass
class Completion:
    id: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)


class Engine(Protocol):
    def submit(self, request: Request) -> None: ...

    def step(self) -> list[Completion]:
        """Advance every request, and return those that reached a stop token or their `max_tokens`."""

    def abort(self) -> list[Completion]:
        """Stop at this token boundary, return what the unfinished requests have so far, and drop the cache."""


@dataclass
class _Running:
    request: Request
    completion: Completion
    cursor: Cursor | None = None


class TorchEngine:
    def __init__(self, policy: Policy, stop_ids: Collection[int]) -> None:
        self._policy, self._stop_ids = policy, stop_ids
        self._running: list[_Running] = []
        self._reset_cache()

    def submit(self, request: Request) -> None:
        self._running.append(_Running(request, Completion(request.id)))

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        if self._cached_version != self._policy.version:
            self._reset_cache()
        tips = torch.tensor([self._extend(running) for running in self._running], device=self._policy.device)
        tokens, positions = self._cache.plan()
        nodes, rows = tips.unique(return_inverse=True)
        predicted = self._policy.distributions(tokens, positions, self._cache, nodes, temperature=1.0)
        finished, running = [], []
        for sequence, token, logprob in zip(self._running, *_sample(predicted[rows], self._running), strict=True):
            completion = sequence.completion
            completion.tokens.append(token)
            completion.logprobs.append(logprob)
            completion.versions.append(self._policy.version)
            if token in self._stop_ids or len(completion.tokens) >= sequence.request.max_tokens:
                finished.append(completion)
            else:
                running.append(sequence)
        self._running = running
        return finished

    def abort(self) -> list[Completion]:
        unfinished, self._running = self._running, []
        self._reset_cache()
        return [running.completion for running in unfinished]

    def _extend(self, running: _Running) -> int:
        if running.cursor is not None:
            return self._cache.extend(running.cursor, running.completion.tokens[-1:])
        running.cursor = self._cache.rewind(running.request.id, running.request.group)
        return self._cache.extend(running.cursor, [*running.request.context, *running.completion.tokens])

    def _reset_cache(self) -> None:
        """The tokens are the state, so the cache can be dropped at any step."""
        self._cache, self._cached_version = TreeCache(self._policy), self._policy.version
        for running in self._running:
            running.cursor = None


def _sample(logprobs: Tensor, sequences: list[_Running]) -> tuple[list[int], list[float]]:
    """One token for each row of [sequences, vocabulary], and its log-probability after temperature."""
    temperatures = [sequence.request.temperature for sequence in sequences]
    if any(temperature not in (0, 1) for temperature in temperatures):
        logprobs = (logprobs / logprobs.new_tensor([t or 1 for t in temperatures])[:, None]).log_softmax(-1)
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    noise = _uniform(
        [sequence.request.seed for sequence in sequences],
        [len(sequence.request.context) + len(sequence.completion.tokens) for sequence in sequences],
    )
    tokens = torch.searchsorted(cumulative, noise.to(logprobs.device)[:, None] * cumulative[:, -1:]).squeeze(1)
    if 0 in temperatures:
        tokens = torch.where(logprobs.new_tensor(temperatures) == 0, logprobs.argmax(-1), tokens)
    return tokens.tolist(), logprobs.gather(1, tokens[:, None]).squeeze(1).tolist()


def _uniform(seeds: list[int], positions: list[int]) -> Tensor:
    """SplitMix64: noise in (0, 1] from seed and position alone, so batching, pauses and placement change nothing."""
    x = np.array(seeds, dtype=np.uint64) + np.array(positions, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy((((x ^ (x >> 31)) >> 11) + 1) / 2.0**53)
