"""A model behind an OpenAI-compatible endpoint."""

import json
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai

from ninefold.envs.reading.values import check_json
from ninefold.errors import first_line
from ninefold.harnesses.messages import END_THINK, THINK, Pieces
from ninefold.rl.chat.types import Ask, ChatConfig, parsed, spelt

_log = logging.getLogger(__name__)
_FAILURES = (openai.OpenAIError, ValueError, LookupError, TypeError, AttributeError, RecursionError)


class EndpointChat:
    def __init__(self, config: ChatConfig) -> None:
        self._config = config
        key = os.environ.get(config.key_variable) or "none"
        self._client = openai.OpenAI(base_url=config.url, api_key=key, timeout=config.timeout)
        self._client.max_retries = config.retries

    def answer(self, asks: Sequence[Ask]) -> list[Pieces | None]:
        with ThreadPoolExecutor(self._config.concurrency) as threads:
            outcomes = list(threads.map(self._attempt, asks))
        if failures := [outcome for outcome in outcomes if isinstance(outcome, Exception)]:
            _log.warning("%d requests to %s failed: %s", len(failures), self._config.url, first_line(failures[0]))
        return [None if isinstance(outcome, Exception) else outcome for outcome in outcomes]

    def problem(self) -> str | None:
        """Why the endpoint cannot be used, if it cannot."""
        outcome = self._attempt(Ask("", (("Say yes.",),), 16, choices=("yes",)))
        return first_line(outcome) if isinstance(outcome, Exception) else None

    def _attempt(self, ask: Ask) -> Pieces | Exception:
        try:
            return self._ask(ask)
        except _FAILURES as error:
            return error

    def _ask(self, ask: Ask) -> Pieces:
        messages: list[Any] = [{"role": "system", "content": ask.system}] if ask.system else []
        for number, turn in enumerate(ask.turns):
            messages.append({"role": "assistant" if number % 2 else "user", "content": "".join(map(str, spelt(turn)))})
        options: dict[str, Any] = {"temperature": ask.temperature, "seed": ask.seed % 2**31}
        if held := bool(ask.choices and self._config.structured):
            schema = {"type": "object", "properties": {"reply": {"type": "string", "enum": list(ask.choices)}}}
            schema |= {"required": ["reply"], "additionalProperties": False}  # type: ignore[dict-item]
            wanted = {"name": "choice", "strict": True, "schema": schema}
            options["response_format"] = {"type": "json_schema", "json_schema": wanted}
        completion = self._client.chat.completions.create(
            model=str(self._config.model), messages=messages, max_completion_tokens=ask.max_tokens, **options
        )
        message = completion.choices[0].message
        text = message.content or ""
        if held and text.lstrip().startswith("{"):
            text = json.loads(text)["reply"]
        thinking = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None)
        check_json([text, thinking])
        return (THINK, thinking, END_THINK, *parsed(text)) if isinstance(thinking, str) else parsed(text)
