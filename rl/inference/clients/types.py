"""Asking a model, wherever it runs."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ninefold.core.settings import setting
from ninefold.harnesses.messages import END_THINK, MARKERS, THINK, Marker, Pieces, without_thinking

_MARKER = re.compile(f"({'|'.join(re.escape(marker.text) for marker in MARKERS)})")
_LOOKS_SPECIAL = re.compile(r"<(?=\||/?(?:think|tool_call|tool_response|s)>)")


@dataclass
class ClientConfig:
    model: str | None = None
    """A folder or a hub name; with `url`, the endpoint's name for it."""
    url: str | None = None
    """An OpenAI-compatible endpoint, up to and including `/v1`."""
    key_variable: str = "OPENAI_API_KEY"
    timeout: float = setting(300.0, above=0)
    retries: int = setting(3, least=0)
    concurrency: int = setting(8, least=1, most=1024)
    structured: bool = True
    """Whether the endpoint can hold a reply to a JSON schema."""
    max_context: int = setting(4096, least=16)
    """Of a local model."""
    thinking_tokens: int = setting(8192, least=0)
    """The room that a reasoning model gets beyond `max_tokens`."""


@dataclass(frozen=True)
class ChatRequest:
    system: str
    turns: tuple[Pieces, ...]
    """The user's and the model's by turns. The user has the first and the last."""
    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    choices: tuple[str, ...] = ()
    """Decoding is held to one of these. None may begin with another."""
    # Synthesis keys its journal by the repr.
    whole: bool = field(default=False, repr=False)
    """Whether the start of a reply is of no use. At an endpoint it never is, since it could be thinking."""


class LLMClient(Protocol):
    def answer(self, asks: Sequence[ChatRequest]) -> list[Pieces | None]:
        """A reply to each; or None where the model refused, was cut off, or could not take the request's text.

        Raises ServiceLost if the service itself is down.
        """


def spelt(pieces: Pieces, known: Collection[Marker] = ()) -> Pieces:
    """Markers that a model does not know become text, and text that looks like one is broken with a space."""
    return tuple(
        _LOOKS_SPECIAL.sub("< ", piece) if isinstance(piece, str) else piece if piece in known else piece.text
        for piece in pieces
    )


def parsed(text: str) -> Pieces:
    """A model's reply, in which a marker is a marker however it was spelt.

    All that comes before the last `</think>` is thinking, since many chat templates write the opening tag themselves.
    """
    thinking, closed, answer = text.rpartition(END_THINK.text)
    if not closed:
        return _marked(text)
    thinking = _MARKER.sub(" ", thinking.lstrip().removeprefix(THINK.text))
    return (THINK, *_marked(thinking), END_THINK, *_marked(answer))


def is_still_thinking(reply: Pieces) -> bool:
    return [piece for piece in reply if piece in (THINK, END_THINK)][-1:] == [THINK]


def _marked(text: str) -> Pieces:
    return tuple(Marker(part) if odd % 2 else part for odd, part in enumerate(_MARKER.split(text)) if part)


def plain(reply: Pieces | None) -> str:
    return "".join(piece for piece in without_thinking(reply or ()) if isinstance(piece, str)).strip()
