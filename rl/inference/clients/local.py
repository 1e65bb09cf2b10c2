"""A model in this process, on the same engine as the policy."""

import functools
import threading
from collections.abc import Sequence

from ninefold.core import interrupts
from ninefold.harnesses.messages import END_THINK, MARKERS, THINK, Opening, Pieces
from ninefold.rl.inference.clients.types import (
    ChatRequest,
    ClientConfig,
    escape_markers,
    is_still_thinking,
    parse_reply,
)
from ninefold.rl.inference.engine import Completion, Engine, GenerationRequest
from ninefold.rl.inference.engines import CacheSize, build_engine
from ninefold.rl.models.hardware import choose_device, choose_precision
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.models.storage.base import from_pretrained
from ninefold.rl.models.vision.config import VisionConfig

_CACHED_CONTEXTS = 4


class LocalClient:
    """An `LLMClient` for a model in a folder or on the hub. Its weights are loaded at the first request."""

    def __init__(self, config: ClientConfig, device: str, *, weightless: bool = False) -> None:
        assert config.model
        self._base = from_pretrained(config.model, weightless=weightless, vision=VisionConfig(enabled=False))
        self._device = choose_device(device)
        self._renderer = self._base.renderer
        self._known_markers = set(MARKERS) - set(self._base.new_markers)
        self._lock = threading.Lock()
        self._thinking_tokens = config.thinking_tokens if self._renderer.thinks else 0
        self._max_context = min(config.max_context, getattr(self._base.config, "max_position_embeddings", 1 << 30))

    def answer(self, requests: Sequence[ChatRequest]) -> list[Pieces | None]:
        # Chains that train at once share one judge.
        with self._lock:
            try:
                return self._answer(requests)
            finally:
                # A resumed run starts with an empty cache, and must get the same bits.
                self._engine.abort()

    def _answer(self, requests: Sequence[ChatRequest]) -> list[Pieces | None]:
        encoded = [self._encode(id, request) for id, request in enumerate(requests)]
        replies: list[Pieces | None] = [None] * len(requests)
        waiting = 0
        for generation in filter(None, encoded):
            self._engine.submit(generation)
            waiting += 1
        while waiting:
            interrupts.check()
            for completion in self._engine.step():
                waiting -= 1
                replies[completion.id] = self._decode(completion, requests[completion.id])
        return replies

    def _encode(self, id: int, request: ChatRequest) -> GenerationRequest | None:
        """Return the request as tokens, or None if it leaves no room for a reply."""
        renderer = self._renderer
        first, *rest = request.turns
        context = renderer.opening(Opening(request.system, "".join(map(str, escape_markers(first)))))
        for number, turn in enumerate(rest):
            render = renderer.observation if number % 2 else renderer.turn
            context += render(escape_markers(turn, self._known_markers))
        choices = tuple(tuple(renderer.turn((choice,))) for choice in request.choices)
        room = self._max_context - len(context)
        needed = max(map(len, choices), default=1)
        if room < needed:
            return None
        max_tokens = needed if choices else min(request.max_tokens + self._thinking_tokens, room)
        return GenerationRequest(id, context, max_tokens, request.seed, request.temperature, choices=choices)

    def _decode(self, completion: Completion, request: ChatRequest) -> Pieces | None:
        """Return the reply, or None if it was cut off too early to be of use."""
        renderer = self._renderer
        text = renderer.text([token for token in completion.tokens if token not in renderer.stop_ids])
        if renderer.opens_thinking:
            text = THINK.text + text
        layout = renderer.chat.layout
        text = text.replace(layout.think, THINK.text).replace(layout.end_think, END_THINK.text)
        reply = parse_reply(text.replace(layout.reply_header, ""))
        cut_off = renderer.stop_ids.isdisjoint(completion.tokens[-1:])
        if is_still_thinking(reply) or (cut_off and request.whole):
            return None
        return reply

    @property
    def cache_size(self) -> CacheSize:
        return CacheSize(tokens=_CACHED_CONTEXTS * self._max_context, states=2 * _CACHED_CONTEXTS)

    @functools.cached_property
    def spec(self) -> PolicySpec:
        """How the model is run."""
        return PolicySpec(
            config=self._base.config,
            vocabulary_size=self._renderer.vocabulary_size,
            quantize=False,
            precision=choose_precision("auto", self._device),
            device=self._device,
            micro_batch_tokens=1024,
            max_context=self._max_context,
        )

    @functools.cached_property
    def _engine(self) -> Engine:
        policy = Policy(self.spec)
        policy.load(self._base.weights())
        # Chains call it from several threads, and a graph cannot be captured on one that has not warmed up.
        return build_engine(policy, self._renderer.stop_ids, self.cache_size, cuda_graphs=False)
