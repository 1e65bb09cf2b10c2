"""The backend that answers from a model in this process, on the engine that training samples with."""

import asyncio
import bisect
import contextlib
import functools
import re
import secrets
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace
from typing import Literal

from ninefold.core import seeds
from ninefold.core.errors import InputError
from ninefold.core.settings import check_bounds, not_none
from ninefold.harnesses.messages import Message
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tokens.segments import TokenKind
from ninefold.rl.inference.engine import GenerationRequest
from ninefold.rl.inference.engines import build_engine
from ninefold.rl.inference.server.loading import (
    ServedModelConfig,
    choose_cache,
    default_sampling,
    load_policy,
    serving_renderer,
)
from ninefold.rl.inference.server.scheduler import Scheduler
from ninefold.rl.inference.server.stops import cut_at_stop, without_begun_stop
from ninefold.rl.inference.server.types import Reply, RequestError, ServerRequest
from ninefold.rl.models.storage.base import from_pretrained
from ninefold.rl.models.storage.declarations import describe_quantization

_LOWEST_TEMPERATURE = 1e-5
"""Anything lower is greedy, since dividing by it could overflow."""


class ServedModel:
    """A `Backend` for a model in a folder or on the hub. It must be closed."""

    def __init__(self, config: ServedModelConfig) -> None:
        if not config.model:
            raise InputError("model: name a folder or a model on the hub")
        check_bounds(config)
        base = from_pretrained(config.model, markers=False, serving=True)
        self.model_name = config.model
        self._renderer = serving_renderer(base)
        self._longest_token = max(map(len, base.renderer.tokenizer.get_vocab()))
        self._variant = functools.lru_cache(maxsize=4)(self._build_variant)
        self._default_effort = config.effort
        try:
            self.check_effort(config.effort)
        except RequestError as error:
            raise InputError(f"effort: {error}") from None
        self.sampling = default_sampling(base.sampling, config)
        self.policy = load_policy(base, config)
        cache = choose_cache(self.policy.spec, config)
        self.max_context = min(not_none(self.policy.spec.max_context), cache.tokens)
        stop_ids = base.renderer.stop_ids
        build = functools.partial(build_engine, self.policy, stop_ids, cache, cuda_graphs=config.cuda_graphs)
        self._scheduler = Scheduler(build)

    def describe(self) -> str:
        """Say in one line how the model runs."""
        spec = self.policy.spec
        facts = [f"{spec.precision} on {spec.device}", f"context {self.max_context}"]
        facts.append(f"temperature {self.sampling.temperature:g}")
        if spec.quantize:
            facts.insert(0, describe_quantization(weights_only=spec.weights_only))
        template = self._renderer.chat.template
        if template.effort_messages:
            facts.append(f"efforts {' '.join(template.efforts)}")
        elif "reasoning_effort" not in template.base:
            facts.append("no efforts")
        return f"{self.model_name}: {', '.join(facts)}"

    def check_effort(self, effort: str | None) -> None:
        """Raise RequestError for an effort that the model's template would refuse."""
        known = self._renderer.chat.template.effort_messages
        if effort and known and effort not in known:
            raise RequestError(f"the reasoning effort must be one of {', '.join(known)}, not {effort!r}")

    def close(self) -> None:
        """Fail the open requests, and stop the engine."""
        self._scheduler.close()

    async def count_tokens(self, request: ServerRequest) -> int:
        _, prompt = await asyncio.to_thread(self._encode, request)
        return len(prompt)

    async def generate(self, request: ServerRequest) -> AsyncGenerator[Reply, None]:
        renderer, prompt = await asyncio.to_thread(self._encode, request)
        reader = _Reader(renderer, request, len(prompt))
        loop = asyncio.get_running_loop()
        progressed = asyncio.Event()

        def notify() -> None:
            # The loop may have closed during the engine's last step.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(progressed.set)

        generation = self._scheduler.submit(self._generation_request(request, prompt), notify)
        try:
            shown = Reply(Message("assistant"), len(prompt), 0)
            if request.stream:
                yield shown
            while not shown.finish:
                await progressed.wait()
                progressed.clear()
                # This is read before the tokens, which are all there once it is set.
                done = generation.done
                if generation.error:
                    raise generation.error
                if not (done or request.stream or request.stop):
                    continue
                reply = reader.read(generation.tokens.copy(), done)
                if reply.finish or (request.stream and _extends(reply.message, shown.message)):
                    shown = reply
                    yield reply
        finally:
            self._scheduler.release(generation)

    def _encode(self, request: ServerRequest) -> tuple[Renderer, list[int]]:
        """Return a request's prompt, and the renderer that can read the reply to it."""
        arguments = dict(request.template_arguments)
        given_effort = arguments.pop("reasoning_effort", None)
        effort = request.effort or (str(given_effort) if given_effort else self._default_effort)
        self.check_effort(effort)
        # Megabytes of text are slow to encode, so what cannot possibly fit is refused first.
        fewest = sum(len(each.text) + len(each.thinking or "") for each in request.messages) // self._longest_token
        if fewest >= self.max_context:
            raise self._too_long(f"at least {fewest}")
        try:
            switches = self._switches(arguments)
            renderer = self._variant(switches) if switches else self._renderer
            if request.tools:
                # This raises if the model's calls could not be read.
                _ = renderer.chat.call_syntax
            return renderer, renderer.chat.prompt(request.messages, request.tools, reasoning_effort=effort)
        except InputError as error:
            raise RequestError(str(error)) from None

    def _switches(self, arguments: dict[str, object]) -> tuple[tuple[str, bool], ...]:
        """Return the arguments that the template mentions. They are written into its source, so none may be text."""
        if not arguments:
            return ()
        mentioned = re.findall(r"[A-Za-z_]\w*", self._renderer.chat.template.base, re.ASCII)
        switches = []
        for name in sorted(arguments.keys() & mentioned):
            value = arguments[name]
            if not isinstance(value, bool):
                raise RequestError(f"chat_template_kwargs.{name}: must be true or false")
            switches.append((name, value))
        return tuple(switches)

    def _build_variant(self, switches: tuple[tuple[str, bool], ...]) -> Renderer:
        """A switch such as `enable_thinking` changes how a turn begins, and so how it is read."""
        template = self._renderer.chat.template
        template = replace(template, arguments={**template.arguments, **dict(switches)})
        return self._renderer.with_template(template)

    def _generation_request(self, request: ServerRequest, prompt: list[int]) -> GenerationRequest:
        room = self.max_context - len(prompt)
        if room < 1:
            raise self._too_long(str(len(prompt)))
        defaults = self.sampling
        temperature = defaults.temperature if request.temperature is None else request.temperature
        top_k = defaults.top_k if request.top_k is None else request.top_k
        return GenerationRequest(
            id=0,
            context=prompt,
            max_tokens=min(request.max_tokens or defaults.max_tokens or room, room),
            seed=secrets.randbits(63) if request.seed is None else seeds.derive("serve", request.seed),
            temperature=temperature if temperature >= _LOWEST_TEMPERATURE else 0,
            top_k=top_k if top_k < self._renderer.vocabulary_size else 0,
            top_p=defaults.top_p if request.top_p is None else request.top_p,
        )

    def _too_long(self, tokens: str) -> RequestError:
        # litellm knows this error by OpenAI's first words.
        message = f"This model's maximum context length is {self.max_context} tokens, and the prompt has {tokens}"
        return RequestError(message, code="context_length_exceeded")


@dataclass(frozen=True)
class _Reader:
    """Reads the tokens sampled for a request into replies."""

    renderer: Renderer
    request: ServerRequest
    prompt_tokens: int

    def read(self, tokens: list[int], done: bool) -> Reply:
        """Return the reply so far, or the last one if the tokens are `done` or hold a stop string."""
        stops = self.request.stop
        ended = done and tokens[-1] in self.renderer.stop_ids
        said = tokens[:-1] if ended else tokens
        message, stop = self._message(said, partial=not done)
        if stop:
            # The engine may have run ahead, so go back to the token that completed it.
            length = bisect.bisect(range(len(said) + 1), False, key=lambda end: bool(self._message(said[:end])[1]))
            if length <= len(said):
                tokens = said[:length]
                message, stop = self._message(tokens)
        elif not done:
            return Reply(without_begun_stop(message, stops), self.prompt_tokens, len(tokens))
        thinking_tokens = sum(kind == TokenKind.THINKING for kind in self.renderer.kinds(tokens))
        finish: Literal["stop", "length"] = "stop" if ended or stop else "length"
        return Reply(message, self.prompt_tokens, len(tokens), finish, stop, thinking_tokens)

    def _message(self, tokens: list[int], partial: bool = True) -> tuple[Message, str | None]:
        return cut_at_stop(self.renderer.chat.read(tokens, self.request.tools, partial=partial), self.request.stop)


def _extends(new: Message, old: Message) -> bool:
    """Whether a reply has grown. Half a character can make a decoder garble, for a moment, the ones before it."""
    return new != old and new.text.startswith(old.text) and (new.thinking or "").startswith(old.thinking or "")
