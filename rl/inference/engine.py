"""What an engine is: it turns token ids into sampled token ids, one step at a time, for many sequences at once."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from ninefold.rl.inference.sampling import sample


@dataclass(frozen=True)
class GenerationRequest:
    id: int
    """When the cache is short of room, lower ids go first."""
    context: Sequence[int]
    max_tokens: int
    seed: int
    temperature: float
    routed: int = 0
    """How many of the context's tokens have had their experts recorded."""
    choices: tuple[tuple[int, ...], ...] = ()
    """If there are any, the completion is one of them. Each ends in a stop token."""


@dataclass
class Completion:
    id: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    routes: list[list[int]] = field(default_factory=list)
    """With routing replay, the experts of every token that was read, from the request's `routed` on."""


class Engine(Protocol):
    def submit(self, request: GenerationRequest) -> None: ...

    def step(self) -> list[Completion]:
        """Advance the requests that fit, and return those that reached a stop token or their `max_tokens`."""

    def abort(self) -> list[Completion]:
        """Stop at this token boundary, return what the unfinished requests have so far, and drop the cache."""


class Job:
    """A request inside an engine. Its tokens are all its state, so a cache can be dropped at any step."""

    def __init__(self, request: GenerationRequest) -> None:
        self.request, self.completion = request, Completion(request.id)
        self.tokens = list(request.context)
        self.done = False


def advance(jobs: Sequence[Job], logprobs: Tensor, version: int, stop_ids: Collection[int]) -> None:
    """Give each job a token from its row of [jobs, vocabulary]."""
    for row, job in enumerate(jobs):
        if job.request.choices:
            said = tuple(job.completion.tokens)
            allowed = sorted({choice[len(said)] for choice in job.request.choices if choice[: len(said)] == said})
            kept = logprobs[row, allowed].log_softmax(-1)
            logprobs[row] = -math.inf
            logprobs[row, allowed] = kept
    temperatures, seeds = [job.request.temperature for job in jobs], [job.request.seed for job in jobs]
    drawn = sample(logprobs, temperatures, seeds, [len(job.tokens) for job in jobs])
    for job, token, logprob in zip(jobs, *drawn, strict=True):
        job.tokens.append(token)
        job.completion.tokens.append(token)
        job.completion.logprobs.append(logprob)
        job.completion.versions.append(version)
        job.done = token in stop_ids or len(job.completion.tokens) >= job.request.max_tokens
