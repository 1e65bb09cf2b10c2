"""The model client that an episode of the classic API is given."""

import importlib
import importlib.util
from collections.abc import Awaitable, Callable
from typing import Any

import verifiers as vf
from openai import APIError, AsyncOpenAI

Request = Callable[..., Awaitable[Any]]


class EpisodeClient:
    """Wraps the requests of one episode, to note a failure and to keep thinking where the environment expects it."""

    def __init__(self, connection: AsyncOpenAI, *, inlines_thinking: bool) -> None:
        """With `inlines_thinking`, a reply's text has its `<think>` block, which the gateway sends apart from it."""
        self.failure: Exception | None = None
        self.was_used = False
        self._inlines_thinking = inlines_thinking
        self._as_sampled: dict[str, dict[str, Any]] = {}
        """The fields of each reply as the gateway sent them, by its text with the thinking inlined."""
        self.client: Any
        # Before 0.1.11 the library takes OpenAI's client, and its messages are dicts.
        if importlib.util.find_spec("verifiers.clients"):
            self.client = importlib.import_module("verifiers.clients").OpenAIChatCompletionsClient(connection)
            self.client.get_response = self._wrap_get_response(self.client.get_response)
        else:
            self.client = connection
            self.client.chat.completions.create = self._wrap_create(self.client.chat.completions.create)

    def _wrap_get_response(self, get_response: Request) -> Request:
        async def wrapped(prompt: Any, *arguments: Any, **options: Any) -> Any:
            self.was_used = True
            try:
                response = await get_response(list(map(self._restore, prompt)), *arguments, **options)
            except vf.ModelError as error:
                self.failure = None if isinstance(error, vf.EmptyModelResponseError) else error
                raise
            self._inline(response.message)
            return response

        return wrapped

    def _wrap_create(self, create: Request) -> Request:
        async def wrapped(*, messages: Any, **options: Any) -> Any:
            self.was_used = True
            try:
                completion = await create(messages=list(map(self._restore, messages)), **options)
            except APIError as error:
                self.failure = None if error.code == "context_length_exceeded" else error
                raise
            self._inline(completion.choices[0].message)
            return completion

        return wrapped

    def _inline(self, message: Any) -> None:
        thinking = getattr(message, "reasoning_content", None)
        if self._inlines_thinking and thinking is not None:
            inlined = f"<think>\n{thinking}\n</think>\n{message.content or ''}"
            self._as_sampled[inlined] = {"content": message.content, "reasoning_content": thinking}
            message.content = inlined

    def _restore(self, message: Any) -> Any:
        """Undo `_inline`, so that the gateway knows the turn for its own, and goes on from its sampled tokens."""
        fields = dict(message)
        sampled = self._as_sampled.get(str(fields.get("content"))) if fields.get("role") == "assistant" else None
        if sampled is None:
            return message
        return message | sampled if isinstance(message, dict) else message.model_copy(update=sampled)
