"""What an engine is: it turns token ids into sampled token ids, one step at a time, for many sequences at once."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from ninefold.harnesses.tokens.routes import Routes, as_routes, equal_with_routes
from ninefold.rl.inference.sampling import Truncation, restrict, sample, truncate


@dataclass(frozen=True)
class GenerationRequest:
    """A context to continue, and how to sample."""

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
    top_k: int = 0
    """Sample among only this many of the likeliest tokens. With 0, among all."""
    top_p: float = 1.0
    """Of those, sample among only the fewest that hold this share of the probability."""


@dataclass
class Completion:
    """The tokens sampled for a request, each with its log-probability and the version of the weights that gave it."""

    id: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    routes: Routes = field(default_factory=as_routes)
    """With routing replay, the experts of every token that was read, from the request's `routed` on."""

    __eq__ = equal_with_routes


class Engine(Protocol):
    """Samples completions for many requests at once."""

    def submit(self, request: GenerationRequest) -> None:
        """Queue a request."""

    def step(self) -> list[Completion]:
        """Advance the requests that fit, and return those that reached a stop token or their `max_tokens`."""

    def abort(self) -> list[Completion]:
        """Stop at this token boundary, return what the unfinished requests have so far, and drop the cache."""

    def release(self) -> None:
        """Give back the memory of the cache. The next step takes it again, and no request is lost."""


class StreamingEngine(Engine, Protocol):
    """An engine in this process, whose requests can be watched and withdrawn between steps."""

    def running(self) -> list[Completion]:
        """Return what each running request has so far. Later steps add to these same objects."""

    def cancel(self, id: int) -> None:
        """Drop a request, if it has not finished, and free its room."""


class Job:
    """A request inside an engine. Its tokens are all its state, so a cache can be dropped at any step."""

    def __init__(self, request: GenerationRequest) -> None:
        self.request = request
        self.completion = Completion(request.id)
        self.tokens = list(request.context)
        self.done = False


def advance(jobs: Sequence[Job], logprobs: Tensor, version: int, stop_ids: Collection[int]) -> None:
    """Sample each job's next token from its row of `logprobs` [jobs, vocabulary], and mark those that are done."""
    allowed = {}
    truncations = {}
    for row, job in enumerate(jobs):
        request = job.request
        if request.choices:
            allowed[row] = _allowed_tokens(job)
        if request.temperature and (request.top_k or request.top_p < 1):
            truncations[row] = Truncation(request.temperature, request.top_k, request.top_p)
    if allowed:
        restrict(logprobs, allowed)
    if truncations:
        truncate(logprobs, truncations)
    temperatures = [job.request.temperature for job in jobs]
    seeds = [job.request.seed for job in jobs]
    positions = [len(job.tokens) for job in jobs]
    tokens, token_logprobs = sample(logprobs, temperatures, seeds, positions)
    for job, token, logprob in zip(jobs, tokens, token_logprobs, strict=True):
        job.tokens.append(token)
        job.completion.tokens.append(token)
        job.completion.logprobs.append(logprob)
        job.completion.versions.append(version)
        job.done = token in stop_ids or len(job.completion.tokens) >= job.request.max_tokens


def _allowed_tokens(job: Job) -> list[int]:
    """Return the tokens that continue one of the request's choices."""
    so_far = tuple(job.completion.tokens)
    return sorted({choice[len(so_far)] for choice in job.request.choices if choice[: len(so_far)] == so_far})
