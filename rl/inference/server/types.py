"""What every API's request is turned into, and the backend that answers it."""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from ninefold.harnesses.chat.native import ToolSpec
from ninefold.harnesses.messages import Message


@dataclass(frozen=True)
class ServerRequest:
    """A conversation to reply to. A sampling setting that is None takes the backend's own."""

    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...] = ()
    effort: str | None = None
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stream: bool = False
    """Whether the client wants the reply as it grows."""
    parallel_calls: bool = True
    """If false, the server sends only a reply's first call."""


@dataclass(frozen=True)
class Reply:
    """A reply so far. Its thinking and text extend those of the one before, and only the last has calls."""

    message: Message
    prompt_tokens: int
    sampled_tokens: int
    finish: Literal["stop", "length"] | None = None
    """None until the last."""
    stop_string: str | None = None
    """The one of the request's `stop` that ended the reply."""
    thinking_tokens: int = 0
    """How many of the sampled tokens were thinking."""


class RequestError(Exception):
    """A request that cannot be answered. Each API reports it in its own form."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        """`code` is OpenAI's, such as `context_length_exceeded`."""
        super().__init__(message)
        self.status = status
        self.code = code


class Backend(Protocol):
    """Answers requests: a served model, or an episode in training."""

    @property
    def model_name(self) -> str:
        """The name that replies and the list of models give."""

    def generate(self, request: ServerRequest) -> AsyncGenerator[Reply, None]:
        """Yield the reply as it grows, or only the last. A RequestError before the first sets the HTTP status.

        If the client hangs up, the generator is cancelled and closed.
        """

    async def count_tokens(self, request: ServerRequest) -> int:
        """Return the length of the request's prompt."""
