"""A model in this process, on the same engine as the policy."""

import functools
import threading
from collections.abc import Sequence

from ninefold import interrupts
from ninefold.harnesses.messages import MARKERS, THINK, Opening, Pieces
from ninefold.rl.chat.types import Ask, ChatConfig, is_still_thinking, parsed, spelt
from ninefold.rl.policy.base import from_pretrained
from ninefold.rl.policy.decoder import is_hybrid, why_not_covered
from ninefold.rl.policy.hardware import choose_device, choose_precision
from ninefold.rl.policy.model import Policy, PolicySpec
from ninefold.rl.rollout.cache import TreeCache
from ninefold.rl.rollout.engine import Engine, Request
from ninefold.rl.rollout.hybrid_cache import HybridCache
from ninefold.rl.rollout.stock_engine import StockEngine
from ninefold.rl.rollout.tree_engine import TreeEngine

_CACHED_CONTEXTS = 4


class LocalChat:
    def __init__(self, config: ChatConfig, device: str) -> None:
        """Weights are loaded at the first question."""
        assert config.model
        self._base, self._device = from_pretrained(config.model), choose_device(device)
        self._codec, self._known = self._base.codec, set(MARKERS) - set(self._base.new_markers)
        self._lock = threading.Lock()
        self._thinking_tokens = config.thinking_tokens if self._codec.thinks else 0
        self._window = min(config.max_context, getattr(self._base.config, "max_position_embeddings", 1 << 30))

    def answer(self, asks: Sequence[Ask]) -> list[Pieces | None]:
        # Chains that train at once share one judge.
        with self._lock:
            try:
                return self._answer(asks)
            finally:
                # A resumed run starts with an empty cache, and must get the same bits.
                self._engine.abort()

    def _answer(self, asks: Sequence[Ask]) -> list[Pieces | None]:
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
                text = self._codec.text([token for token in completion.tokens if token not in self._codec.stop_ids])
                reply = parsed(THINK.text * self._codec.opens_thinking + text)
                cut_off = self._codec.stop_ids.isdisjoint(completion.tokens[-1:])
                if not (is_still_thinking(reply) or (cut_off and asks[completion.id].whole)):
                    replies[completion.id] = reply
        return replies

    def _request(self, id: int, ask: Ask) -> Request | None:
        codec, (first, *rest) = self._codec, ask.turns
        context = codec.opening(Opening(ask.system, "".join(map(str, spelt(first)))))
        for number, turn in enumerate(rest):
            context += (codec.observation if number % 2 else codec.turn)(spelt(turn, self._known))
        choices = tuple(tuple(codec.turn((choice,))) for choice in ask.choices)
        room = self._window - len(context)
        if room < (needed := max(map(len, choices), default=1)):
            return None
        most = needed if choices else min(ask.max_tokens + self._thinking_tokens, room)
        return Request(id, context, most, ask.seed, ask.temperature, choices=choices)

    @functools.cached_property
    def _engine(self) -> Engine:
        config, codec, fast = self._base.config, self._codec, not why_not_covered(self._base.config)
        precision = choose_precision("auto", self._device)
        policy = Policy(PolicySpec(config, codec.vocabulary_size, False, precision, self._device, 1024, fast))
        policy.load(self._base.weights())
        if not fast:
            return StockEngine(policy, codec.stop_ids)
        spec, nodes = policy.spec, _CACHED_CONTEXTS * self._window
        cache = HybridCache(spec, nodes, 2 * _CACHED_CONTEXTS) if is_hybrid(config) else TreeCache(spec, nodes)
        return TreeEngine(policy, codec.stop_ids, cache)
