"""The thread that runs the engine, and batches whatever requests are open."""

import itertools
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ninefold.rl.inference.engine import Completion, GenerationRequest, StreamingEngine
from ninefold.rl.inference.server.types import RequestError
from ninefold.rl.models.kernels.batch_invariance import batch_invariant

_log = logging.getLogger(__name__)
_STOPPING = "the server is stopping"


@dataclass
class Generation:
    """A request's progress. The engine's thread adds tokens, sets `done` after the last, and calls `notify`."""

    request: GenerationRequest
    notify: Callable[[], None]
    tokens: list[int] = field(default_factory=list)
    done: bool = False
    error: RequestError | None = None


class Scheduler:
    """Continuous batching: between any two steps of the engine, new requests join and cancelled ones leave."""

    def __init__(self, build_engine: Callable[[], StreamingEngine]) -> None:
        self._build_engine = build_engine
        self._engine: StreamingEngine | None = build_engine()
        self._ids = itertools.count()
        self._changed = threading.Condition()
        self._closed = False
        self._open: dict[int, Generation] = {}
        """The requests that someone still waits for. `_changed` guards it."""
        self._submitted: dict[int, int] = {}
        """The requests that the engine has, each with how many tokens it had by then. Only the thread uses it."""
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, request: GenerationRequest, notify: Callable[[], None]) -> Generation:
        """Queue a request. It gets a new id, so that earlier requests go first."""
        with self._changed:
            if self._closed:
                raise RequestError(_STOPPING, 503)
            generation = Generation(replace(request, id=next(self._ids)), notify)
            self._open[generation.request.id] = generation
            self._changed.notify()
        return generation

    def release(self, generation: Generation) -> None:
        """Stop sampling for a request, if it has not ended."""
        with self._changed:
            self._open.pop(generation.request.id, None)

    def close(self) -> None:
        """Fail the open requests, and wait for the engine's step to end."""
        with self._changed:
            self._closed = True
            for generation in list(self._open.values()):
                self._end(generation, RequestError(_STOPPING, 503))
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        with batch_invariant():
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._open or self._closed)
                    if self._closed:
                        return
                    batch = dict(self._open)
                if self._try_step(batch):
                    continue
                # Only a request that also fails alone is to blame.
                for id, generation in batch.items():
                    if id in self._open and (len(batch) == 1 or not self._try_step({id: generation})):
                        self._end(generation, RequestError("the model failed on this request; the log says why", 500))

    def _try_step(self, batch: dict[int, Generation]) -> bool:
        """Run a step, and return whether it worked. After a failure the engine's state is unknown, so it is dropped."""
        try:
            self._step(batch)
        except Exception:
            _log.exception("The engine failed on a batch of %d.", len(batch))
            self._engine = None
            self._submitted = {}
            return False
        return True

    def _step(self, batch: dict[int, Generation]) -> None:
        self._engine = engine = self._engine or self._build_engine()
        for id in self._submitted.keys() - batch.keys():
            engine.cancel(id)
            del self._submitted[id]
        for id, generation in batch.items():
            if id not in self._submitted:
                engine.submit(_remainder(generation))
                self._submitted[id] = len(generation.tokens)
        finished = engine.step()
        for completion in engine.running():
            self._add_tokens(batch[completion.id], completion)
            batch[completion.id].notify()
        for completion in finished:
            self._add_tokens(batch[completion.id], completion)
            del self._submitted[completion.id]
            self._end(batch[completion.id])

    def _add_tokens(self, generation: Generation, completion: Completion) -> None:
        generation.tokens += completion.tokens[len(generation.tokens) - self._submitted[completion.id] :]

    def _end(self, generation: Generation, error: RequestError | None = None) -> None:
        self.release(generation)
        generation.error = error or generation.error
        generation.done = True
        generation.notify()


def _remainder(generation: Generation) -> GenerationRequest:
    """Return the request for the tokens still to come. Noise depends on position, so they are the same tokens."""
    request = generation.request
    context = [*request.context, *generation.tokens]
    return replace(request, context=context, max_tokens=request.max_tokens - len(generation.tokens))
