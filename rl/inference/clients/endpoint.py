"""A model behind an OpenAI-compatible endpoint."""

import contextlib
import json
import logging
import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import parse_qsl

import openai

from ninefold.core.errors import ServiceLost, first_line
from ninefold.core.redaction import redacted, remember_variable
from ninefold.data.reading.values import check_json
from ninefold.harnesses.messages import END_THINK, THINK, Pieces, without_thinking
from ninefold.rl.inference.clients.types import ChatRequest, ClientConfig, is_still_thinking, parsed, plain, spelt

_PROBE = ChatRequest("", (("Say yes.",),), 16, choices=("yes",))
_REJECTING_STATUSES = (400, 413, 422)
_BROKEN_FINISHES = ("error", "abort", "insufficient_system_resource")
_log = logging.getLogger(__name__)


class _Unusable(Exception):
    """The service is up, but its model gave this request no answer."""


class _Rejected(Exception):
    """The service would not take a request: for its length or content, or because it takes none."""


class EndpointClient:
    def __init__(self, config: ClientConfig) -> None:
        self._config = config
        remember_variable(config.key_variable)
        # The client would append each route to the query.
        address, _, query = str(config.url).partition("?")
        self._client = openai.OpenAI(
            base_url=address,
            default_query=dict(parse_qsl(query)),
            api_key=os.environ.get(config.key_variable) or "none",
            timeout=config.timeout,
            max_retries=config.retries,
        )
        self._thinks = False
        self._refused: set[str] = set()
        """The options that the model does not take, as `_label` writes them."""

    def answer(self, asks: Sequence[ChatRequest]) -> list[Pieces | None]:
        outages: list[ServiceLost] = []
        reasons: list[str] = []

        def attempt(ask: ChatRequest) -> Pieces | None:
            try:
                return None if outages else self._answer(ask)
            except ServiceLost as outage:
                outages.append(outage)
            except _Unusable as reason:
                reasons.append(str(reason))
            return None

        with ThreadPoolExecutor(self._config.concurrency) as threads:
            replies = list(threads.map(attempt, asks))
        if outages:
            raise outages[0]
        for reason, count in Counter(reasons).most_common(3):
            _log.warning("%s gave no answer to %d of %d requests: %s", self._config.model, count, len(asks), reason)
        return replies

    def check(self) -> None:
        """Raises ServiceLost unless the endpoint takes a request that nothing could be wrong with."""
        try:
            with contextlib.suppress(_Unusable):
                self._ask(_PROBE)
        except _Rejected as rejection:
            raise self._lost(str(rejection)) from None

    def _answer(self, ask: ChatRequest) -> Pieces:
        try:
            return self._ask(ask)
        except _Rejected as rejection:
            # Some services give the same status for a revoked key or an empty account.
            self.check()
            raise _Unusable(redacted(str(rejection))) from None

    def _ask(self, ask: ChatRequest) -> Pieces:
        reply = None if self._thinks else self._reply(ask, ask.max_tokens)
        # Thinking may be hidden or have no opening tag, so any reply that was cut off gets room for it.
        if reply is None and self._config.thinking_tokens:
            try:
                reply = self._reply(ask, ask.max_tokens + self._config.thinking_tokens)
            except _Rejected:
                # That is more than the model's window, so it gets what is left of the window.
                reply = self._reply(ask, None)
        if reply is None:
            raise _Unusable("the reply was cut off; raise max_tokens or thinking_tokens")
        return reply

    def _reply(self, ask: ChatRequest, max_tokens: int | None) -> Pieces | None:
        """None if it was cut off."""
        completion = self._complete(self._request(ask, max_tokens))
        choice = completion.choices[0]
        if choice.finish_reason == "content_filter" or choice.message.refusal:
            raise _Unusable("the model or its content filter refused")
        reply = _pieces(choice.message)
        hidden = getattr(getattr(completion.usage, "completion_tokens_details", None), "reasoning_tokens", 0)
        if (hidden or THINK in reply) and self._config.thinking_tokens:
            self._thinks = True
        if choice.finish_reason in ("length", "max_tokens", "model_length") or is_still_thinking(reply):
            return None
        if not any(not isinstance(piece, str) or piece.strip() for piece in without_thinking(reply)):
            raise _Unusable("the reply was empty")
        return _unwrapped(reply) if ask.choices and self._config.structured else reply

    def _request(self, ask: ChatRequest, max_tokens: int | None) -> dict[str, Any]:
        messages = [{"role": "system", "content": ask.system}] if ask.system else []
        for number, turn in enumerate(ask.turns):
            messages.append({"role": "assistant" if number % 2 else "user", "content": "".join(map(str, spelt(turn)))})
        request = {"model": self._config.model, "messages": messages}
        options: dict[str, Any] = {"temperature": ask.temperature, "seed": ask.seed % 2**31}
        if max_tokens is not None:
            options["max_completion_tokens"] = max_tokens
        if ask.choices and self._config.structured:
            schema = {"type": "object", "properties": {"reply": {"type": "string", "enum": list(ask.choices)}}}
            schema |= {"required": ["reply"], "additionalProperties": False}  # type: ignore[dict-item]
            wanted = {"name": "choice", "strict": True, "schema": schema}
            options["response_format"] = {"type": "json_schema", "json_schema": wanted}
        return request | {name: value for name, value in options.items() if _label(name, value) not in self._refused}

    def _complete(self, request: dict[str, Any]) -> Any:
        """Send a request, and again without `temperature` or `seed` if it is rejected for one of them."""
        try:
            return self._send(request)
        except _Rejected as rejection:
            name = next((name for name in ("temperature", "seed") if name in request and name in str(rejection)), None)
            if name is None:
                raise
        completion = self._complete({key: value for key, value in request.items() if key != name})
        # Only now is it certain, since an error may also quote the text that was sent.
        label = _label(name, request[name])
        if label not in self._refused:
            self._refused.add(label)
            _log.warning("%s does not take %s, so it is asked without.", self._config.model, label)
        return completion

    def _send(self, request: dict[str, Any]) -> Any:
        """The client retries by status. A gateway may also report a failure in a body with status 200."""
        for _ in range(self._config.retries + 1):
            try:
                with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    completion = self._client.chat.completions.create(**request)
                    choice = completion.choices[0]
                    if hasattr(choice.message, "content") and choice.finish_reason not in _BROKEN_FINISHES:
                        return completion
            except openai.OpenAIError as error:
                if getattr(error, "status_code", None) in _REJECTING_STATUSES:
                    raise _Rejected(first_line(error)) from None
                raise self._lost(first_line(error)) from None
        raise self._lost("what it sends is not a chat completion")

    def _lost(self, reason: str) -> ServiceLost:
        return ServiceLost(redacted(f"{self._config.model} at {self._config.url} does not answer: {reason}"))


def _label(name: str, value: object) -> str:
    """A model that refuses one temperature may take another."""
    return f"{name}={value}" if name == "temperature" else name


def _pieces(message: Any) -> Pieces:
    text = message.content or ""
    thinking = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None)
    try:
        if isinstance(text, list):
            text = "".join(part["text"] for part in text if part["type"] == "text")
        check_json([text, thinking])
        return parsed(f"{THINK.text}{thinking}{END_THINK.text}{text}" if isinstance(thinking, str) else text)
    except (ValueError, LookupError, TypeError):
        raise _Unusable("the reply was not text") from None


def _unwrapped(reply: Pieces) -> Pieces:
    """The choice inside a reply that keeps to the JSON schema."""
    try:
        choice = json.loads(plain(reply))["reply"]
        check_json(choice)
        return parsed(choice)
    except (ValueError, LookupError, TypeError, RecursionError):
        return reply
