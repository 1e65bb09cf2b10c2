"""A vLLM server behind the engine's interface."""

from collections.abc import Collection
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from ninefold.core import seeds
from ninefold.core.errors import RunError
from ninefold.rl.inference.engine import Completion, GenerationRequest
from ninefold.rl.inference.vllm.client import VllmClient

_SECONDS_IN_A_STEP = 0.05
_SECONDS_BETWEEN_ABORTS = 0.5


class VllmEngine:
    """An `Engine` that sends each request to a vLLM server, from a thread of its own."""

    def __init__(self, server: VllmClient, stop_ids: Collection[int], concurrency: int, version: int = 0) -> None:
        """`version` is that of the weights which the server has."""
        self._server = server
        self._stop_ids = sorted(stop_ids)
        self._threads = ThreadPoolExecutor(concurrency)
        self._open: dict[Future[Completion], GenerationRequest] = {}
        self._version = version

    def submit(self, request: GenerationRequest) -> None:
        self._open[self._threads.submit(self._complete, request)] = request

    def step(self) -> list[Completion]:
        done = wait(self._open, _SECONDS_IN_A_STEP, FIRST_COMPLETED).done
        completions = []
        for call in done:
            del self._open[call]
            completions.append(call.result())
        return completions

    def abort(self) -> list[Completion]:
        calls = self._open
        self._open = {}
        sent = [call for call in calls if not call.cancel()]
        # A request that was on its way during the pause starts after it, and needs another.
        while not all(call.done() for call in sent):
            self._server.pause()
            wait(sent, _SECONDS_BETWEEN_ABORTS)
            self._server.resume()
        # Some versions refuse such a request instead. Then it has sampled nothing.
        lost = [call for call in calls if call.cancelled() or isinstance(call.exception(), RunError)]
        return [Completion(request.id) if call in lost else call.result() for call, request in calls.items()]

    def release(self) -> None:
        """Do nothing: the cache is the server's."""

    def close(self) -> None:
        """Let the threads end. Requests that have not been sent never are."""
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _complete(self, request: GenerationRequest) -> Completion:
        # vLLM's noise starts afresh with each request, so the seed must differ from turn to turn.
        options = {"seed": seeds.derive(request.seed, len(request.context)), "stop_token_ids": self._stop_ids}
        choice = self._server.complete(list(request.context), request.max_tokens, request.temperature, **options)
        tokens = choice["token_ids"] or []
        logprobs = choice["logprobs"]["token_logprobs"] if tokens else []
        if len(logprobs) != len(tokens):
            raise RunError(f"vLLM gave {len(logprobs)} log-probabilities for {len(tokens)} tokens")
        return Completion(request.id, tokens, logprobs, [self._version] * len(tokens))
