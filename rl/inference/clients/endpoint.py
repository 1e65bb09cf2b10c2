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
from ninefold.core.redaction import redacted, register_variable
from ninefold.data.reading.cells import check_json
from ninefold.harnesses.messages import END_THINK, THINK, Pieces, without_thinking_pieces
from ninefold.rl.inference.clients.types import (
    ChatRequest,
    ClientConfig,
    escape_markers,
    is_still_thinking,
    parse_reply,
    reply_text,
)

_PROBE = ChatRequest("", (("Say yes.",),), 16, choices=("yes",))
_REJECTING_STATUSES = (400, 413, 422)
_BROKEN_FINISHES = ("error", "abort", "insufficient_system_resource")
_log = logging.getLogger(__name__)


class _Unusable(Exception):
    """The service is up, but its model gave this request no answer."""


class _Rejected(Exception):
    """The service would not take a request: for its length or content, or because it takes none."""


class EndpointClient:
    """An `LLMClient` that sends chat completions, several at a time."""

    def __init__(self, config: ClientConfig) -> None:
        self._config = config
        register_variable(config.key_variable)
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

    def answer(self, requests: Sequence[ChatRequest]) -> list[Pieces | None]:
        outages: list[ServiceLost] = []
        reasons: list[str] = []

        def attempt(request: ChatRequest) -> Pieces | None:
            try:
                return None if outages else self._answer(request)
            except ServiceLost as outage:
                outages.append(outage)
            except _Unusable as reason:
                reasons.append(str(reason))
            return None

        with ThreadPoolExecutor(self._config.concurrency) as threads:
            replies = list(threads.map(attempt, requests))
        if outages:
            raise outages[0]
        for reason, count in Counter(reasons).most_common(3):
            _log.warning("%s gave no answer to %d of %d requests: %s", self._config.model, count, len(requests), reason)
        return replies

    def check(self) -> None:
        """Raises ServiceLost unless the endpoint takes a request that nothing could be wrong with."""
        try:
            with contextlib.suppress(_Unusable):
                self._ask(_PROBE)
        except _Rejected as rejection:
            raise self._lost(str(rejection)) from None

    def _answer(self, request: ChatRequest) -> Pieces:
        try:
            return self._ask(request)
        except _Rejected as rejection:
            # Some services give the same status for a revoked key or an empty account.
            self.check()
            raise _Unusable(redacted(str(rejection))) from None

    def _ask(self, request: ChatRequest) -> Pieces:
        reply = None if self._thinks else self._reply(request, request.max_tokens)
        # Thinking may be hidden or have no opening tag, so any reply that was cut off gets room for it.
        if reply is None and self._config.thinking_tokens:
            try:
                reply = self._reply(request, request.max_tokens + self._config.thinking_tokens)
            except _Rejected:
                # That is more than the model's window, so it gets what is left of the window.
                reply = self._reply(request, None)
        if reply is None:
            raise _Unusable("the reply was cut off; raise max_tokens or thinking_tokens")
        return reply

    def _reply(self, request: ChatRequest, max_tokens: int | None) -> Pieces | None:
        """Return the reply, or None if it was cut off."""
        completion = self._complete(self._body(request, max_tokens))
        choice = completion.choices[0]
        if choice.finish_reason == "content_filter" or choice.message.refusal:
            raise _Unusable("the model or its content filter refused")
        reply = _pieces(choice.message)
        details = getattr(completion.usage, "completion_tokens_details", None)
        thought_in_secret = getattr(details, "reasoning_tokens", 0)
        if (thought_in_secret or THINK in reply) and self._config.thinking_tokens:
            self._thinks = True
        if choice.finish_reason in ("length", "max_tokens", "model_length") or is_still_thinking(reply):
            return None
        if all(isinstance(piece, str) and not piece.strip() for piece in without_thinking_pieces(reply)):
            raise _Unusable("the reply was empty")
        return _choice_in(reply) if request.choices and self._config.structured else reply

    def _body(self, request: ChatRequest, max_tokens: int | None) -> dict[str, Any]:
        messages = [{"role": "system", "content": request.system}] if request.system else []
        for number, turn in enumerate(request.turns):
            role = "assistant" if number % 2 else "user"
            messages.append({"role": role, "content": "".join(map(str, escape_markers(turn)))})
        body = {"model": self._config.model, "messages": messages}
        options: dict[str, Any] = {"temperature": request.temperature, "seed": request.seed % 2**31}
        if max_tokens is not None:
            options["max_completion_tokens"] = max_tokens
        if request.choices and self._config.structured:
            options["response_format"] = _choice_format(request.choices)
        return body | {name: value for name, value in options.items() if _label(name, value) not in self._refused}

    def _complete(self, body: dict[str, Any]) -> Any:
        """Send a request, and again without `temperature` or `seed` if it is rejected for one of them."""
        try:
            return self._send(body)
        except _Rejected as rejection:
            name = next((name for name in ("temperature", "seed") if name in body and name in str(rejection)), None)
            if name is None:
                raise
        completion = self._complete({key: value for key, value in body.items() if key != name})
        # Only now is it certain, since an error may also quote the text that was sent.
        label = _label(name, body[name])
        if label not in self._refused:
            self._refused.add(label)
            _log.warning("%s does not take %s, so it is asked without.", self._config.model, label)
        return completion

    def _send(self, body: dict[str, Any]) -> Any:
        """Send a request. OpenAI's client retries by status, and this retries a failure that came with status 200."""
        for _ in range(self._config.retries + 1):
            try:
                with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    completion = self._client.chat.completions.create(**body)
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


def _choice_format(choices: Sequence[str]) -> dict[str, Any]:
    """Return a `response_format` that allows only these replies."""
    schema = {
        "type": "object",
        "properties": {"reply": {"type": "string", "enum": list(choices)}},
        "required": ["reply"],
        "additionalProperties": False,
    }
    return {"type": "json_schema", "json_schema": {"name": "choice", "strict": True, "schema": schema}}


def _label(name: str, value: object) -> str:
    """Name an option in `_refused`. A model that refuses one temperature may take another."""
    return f"{name}={value}" if name == "temperature" else name


def _pieces(message: Any) -> Pieces:
    text = message.content or ""
    thinking = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None)
    try:
        if isinstance(text, list):
            text = "".join(part["text"] for part in text if part["type"] == "text")
        check_json([text, thinking])
        return parse_reply(f"{THINK.text}{thinking}{END_THINK.text}{text}" if isinstance(thinking, str) else text)
    except (ValueError, LookupError, TypeError):
        raise _Unusable("the reply was not text") from None


def _choice_in(reply: Pieces) -> Pieces:
    """Return the choice inside a reply that keeps to the JSON schema."""
    try:
        choice = json.loads(reply_text(reply))["reply"]
        check_json(choice)
        return parse_reply(choice)
    except (ValueError, LookupError, TypeError, RecursionError):
        return reply
