"""A model in this process, on the same engine as the policy."""

import functools
import threading
from collections.abc import Sequence

from ninefold.core import interrupts
from ninefold.harnesses.messages import MARKERS, THINK, Opening, Pieces
from ninefold.rl.inference.clients.types import ChatRequest, ClientConfig, is_still_thinking, parsed, spelt
from ninefold.rl.inference.engine import Engine, GenerationRequest
from ninefold.rl.inference.hf_engine import HFEngine
from ninefold.rl.inference.hybrid_cache import HybridCache
from ninefold.rl.inference.kv_cache import TreeCache
from ninefold.rl.inference.tree_engine import TreeEngine
from ninefold.rl.models.base import from_pretrained
from ninefold.rl.models.forward.decoder import is_hybrid, why_not_covered
from ninefold.rl.models.hardware import choose_device, choose_precision
from ninefold.rl.models.policy import Policy, PolicySpec

_CACHED_CONTEXTS = 4


class LocalClient:
    def __init__(self, config: ClientConfig, device: str) -> None:
        """Weights are loaded at the first question."""
        assert config.model
        self._base, self._device = from_pretrained(config.model), choose_device(device)
        self._renderer, self._known = self._base.renderer, set(MARKERS) - set(self._base.new_markers)
        self._lock = threading.Lock()
        self._thinking_tokens = config.thinking_tokens if self._renderer.thinks else 0
        self._window = min(config.max_context, getattr(self._base.config, "max_position_embeddings", 1 << 30))

    def answer(self, asks: Sequence[ChatRequest]) -> list[Pieces | None]:
        # Chains that train at once share one judge.
        with self._lock:
            try:
                return self._answer(asks)
            finally:
                # A resumed run starts with an empty cache, and must get the same bits.
                self._engine.abort()

    def _answer(self, asks: Sequence[ChatRequest]) -> list[Pieces | None]:
        requests = [self._request(id, ask) for id, ask in enumerate(asks)]
        replies: list[Pieces | None] = [None] * len(asks)
        waiting = 0
        for request in filter(None, requests):
            self._engine.submit(request)
            waiting += 1
        while waiting:
            interrupts.check()
            for completion in self._engine.step():
                waiting -= 1
                text = self._renderer.text(
                    [token for token in completion.tokens if token not in self._renderer.stop_ids]
                )
                reply = parsed(THINK.text * self._renderer.opens_thinking + text)
                cut_off = self._renderer.stop_ids.isdisjoint(completion.tokens[-1:])
                if not (is_still_thinking(reply) or (cut_off and asks[completion.id].whole)):
                    replies[completion.id] = reply
        return replies

    def _request(self, id: int, ask: ChatRequest) -> GenerationRequest | None:
        renderer, (first, *rest) = self._renderer, ask.turns
        context = renderer.opening(Opening(ask.system, "".join(map(str, spelt(first)))))
        for number, turn in enumerate(rest):
            context += (renderer.observation if number % 2 else renderer.turn)(spelt(turn, self._known))
        choices = tuple(tuple(renderer.turn((choice,))) for choice in ask.choices)
        room = self._window - len(context)
        if room < (needed := max(map(len, choices), default=1)):
            return None
        most = needed if choices else min(ask.max_tokens + self._thinking_tokens, room)
        return GenerationRequest(id, context, most, ask.seed, ask.temperature, choices=choices)

    @functools.cached_property
    def _engine(self) -> Engine:
        config, renderer, fast = self._base.config, self._renderer, not why_not_covered(self._base.config)
        precision = choose_precision("auto", self._device)
        policy = Policy(PolicySpec(config, renderer.vocabulary_size, False, precision, self._device, 1024, fast))
        policy.load(self._base.weights())
        if not fast:
            return HFEngine(policy, renderer.stop_ids)
        spec, nodes = policy.spec, _CACHED_CONTEXTS * self._window
        cache = HybridCache(spec, nodes, 2 * _CACHED_CONTEXTS) if is_hybrid(config) else TreeCache(spec, nodes)
        return TreeEngine(policy, renderer.stop_ids, cache)
