"""One episode's gateway: it runs the agent and its HTTP server, and queues their requests for the engine's thread."""

import asyncio
import contextlib
import socket
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from typing import NamedTuple

from ninefold.envs.outside_agent import OutsideAgent
from ninefold.rl.inference.server.types import Reply, RequestError, ServerRequest

_MAX_CONNECTIONS = 64
_SAMPLING_FIELDS = ("frequency_penalty", "presence_penalty", "repetition_penalty", "min_p", "logit_bias")
"""The rollout decides how to sample, so an agent may send these."""


class Pending(NamedTuple):
    """A request, and where its reply or its RequestError goes."""

    request: ServerRequest
    reply: Future[Reply]


class EpisodeGateway:
    """The agent's `Gateway`, and its server's `Backend`."""

    model = model_name = "policy"

    def __init__(self, agent: OutsideAgent, max_context: int, count: Callable[[ServerRequest], int]) -> None:
        """`count` gives a request's length in tokens. The agent starts at once."""
        self.max_context = max_context
        self.over = threading.Event()
        self.overflowed = threading.Event()
        """Set once a request has been too large to read."""
        self.error: BaseException | None = None
        """What the agent raised, once it has returned."""
        self._agent = agent
        self._count = count
        self._servers = contextlib.ExitStack()
        self._lock = threading.Lock()
        self._queue: deque[Pending] = deque()
        self._unanswered = 0
        self._own_seconds = 0.0
        self._since = time.monotonic()
        # A jail dies with the thread that started it, and so with the process, however that ends.
        self._thread = threading.Thread(target=self._run, name="agent", daemon=True)
        self._thread.start()

    # For the agent

    def serve(self, listener: socket.socket, key: str | None = None) -> None:
        # Most runs have no outside agent, and need not load a web framework in each actor.
        from ninefold.rl.inference.server import access, app, listening

        find_backend = access.with_key(self, key) if key else lambda _: self
        routes = app.create_app(find_backend, ignored_fields=_SAMPLING_FIELDS, on_too_large=self.overflowed.set)
        self._servers.enter_context(listener)
        self._servers.enter_context(listening.serving(routes, listener, _MAX_CONNECTIONS))

    def own_seconds(self) -> float:
        return self._count_time(0)

    # For the HTTP server

    async def generate(self, request: ServerRequest) -> AsyncGenerator[Reply, None]:
        """Yield the whole reply at once. A request whose client hangs up before its turn is never sampled."""
        pending = Pending(request, Future())
        with self._lock:
            if self.over.is_set():
                raise episode_over()
            self._queue.append(pending)
        self._count_time(1)
        pending.reply.add_done_callback(lambda _: self._count_time(-1))
        yield await asyncio.wrap_future(pending.reply)

    async def count_tokens(self, request: ServerRequest) -> int:
        return self._count(request)

    # For the episode

    @property
    def running(self) -> bool:
        """Whether the agent has yet to return."""
        return self._thread.is_alive()

    def take(self) -> Pending | None:
        """Return the oldest request whose client is still waiting, if any. The caller must answer it."""
        with contextlib.suppress(IndexError):
            while True:
                pending = self._queue.popleft()
                if pending.reply.set_running_or_notify_cancel():
                    return pending
        return None

    def end(self) -> None:
        """Tell the agent to return, and refuse every request from now on."""
        with self._lock:
            self.over.set()
        for pending in iter(self.take, None):
            pending.reply.set_exception(episode_over())

    def join(self, seconds: float) -> None:
        """Wait for the agent to return."""
        self._thread.join(seconds)

    def _run(self) -> None:
        try:
            with self._servers:
                self._agent.run(self)
        except BaseException as error:
            self.error = error

    def _count_time(self, change: int) -> float:
        """Bring the agent's own time up to now, and then change the number of unanswered requests."""
        with self._lock:
            now = time.monotonic()
            if not self._unanswered:
                self._own_seconds += now - self._since
            self._since = now
            self._unanswered += change
            return self._own_seconds


def episode_over() -> RequestError:
    """Return the refusal of an episode that has no tokens left. Clients do not retry this one."""
    # LiteLLM tells this error by its words.
    message = "This model's maximum context length is reached, or the episode's tokens are spent"
    return RequestError(message, 400, "context_length_exceeded")
