"""The interface to a model that is queried, wherever it runs, and the handling of markers in its text."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from ninefold.core.settings import setting
from ninefold.harnesses.messages import END_THINK, MARKERS, THINK, Marker, Pieces, without_thinking_pieces

_MARKER = re.compile(f"({'|'.join(re.escape(marker.text) for marker in MARKERS)})")
_LOOKS_SPECIAL = re.compile(r"<(?=\||/?(?:think|tool_call|tool_response|s)>)")


@dataclass
class ClientConfig:
    """A model that is queried and never trained. It runs in this process, or behind `url`."""

    model: str | None = None
    """A folder or a hub name; with `url`, the endpoint's name for the model. With null, no model is set."""
    url: str | None = None
    """An OpenAI-compatible endpoint, up to and including `/v1`. With null, the model runs in this process."""
    key_variable: str = "OPENAI_API_KEY"
    """The environment variable that holds the endpoint's API key."""
    timeout: float = setting(300.0, above=0)
    """Seconds to wait for the endpoint to answer one request."""
    retries: int = setting(3, at_least=0)
    """How many times a request that the endpoint failed is sent again."""
    concurrency: int = setting(8, at_least=1, at_most=1024)
    """How many requests are open at the endpoint at once."""
    structured: bool = True
    """Whether the endpoint can hold a reply to a JSON schema."""
    max_context: int = setting(4096, at_least=16)
    """The most tokens in a request and its reply together, for a model that runs in this process."""
    thinking_tokens: int = setting(8192, at_least=0)
    """The tokens that a reasoning model gets for thinking, beyond those for its reply."""


@dataclass(frozen=True)
class ChatRequest:
    """A conversation for a model to reply to."""

    system: str
    turns: tuple[Pieces, ...]
    """The user's and the model's, alternating. The user has the first and the last."""
    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    choices: tuple[str, ...] = ()
    """Decoding is held to one of these. None may begin with another."""
    whole: bool = False
    """Whether to discard a reply that was cut off. An endpoint's always is, since it could be all thinking."""


class LLMClient(Protocol):
    """A model that answers chat requests."""

    def answer(self, requests: Sequence[ChatRequest]) -> list[Pieces | None]:
        """Return a reply to each, or None where the model refused, was cut off, or could not take the request's text.

        Raises ServiceLost if the service itself is down.
        """


def escape_markers(pieces: Pieces, known: Collection[Marker] = ()) -> Pieces:
    """Turn markers that a model does not know into text, and break text that looks like a marker with a space."""
    escaped: list[str | Marker] = []
    for piece in pieces:
        if isinstance(piece, str):
            escaped.append(_LOOKS_SPECIAL.sub("< ", piece))
        else:
            escaped.append(piece if piece in known else piece.text)
    return tuple(escaped)


def parse_reply(text: str) -> Pieces:
    """Split a model's reply into text and markers, whichever tokens spelt them.

    All that comes before the last `</think>` is thinking, since many chat templates write the opening tag themselves.
    """
    thinking, closed, answer = text.rpartition(END_THINK.text)
    if not closed:
        return _split_markers(text)
    thinking = _MARKER.sub(" ", thinking.lstrip().removeprefix(THINK.text))
    return (THINK, *_split_markers(thinking), END_THINK, *_split_markers(answer))


def is_still_thinking(reply: Pieces) -> bool:
    """Whether a reply ends inside its thinking."""
    tags = [piece for piece in reply if piece in (THINK, END_THINK)]
    return tags[-1:] == [THINK]


def _split_markers(text: str) -> Pieces:
    # The split puts the markers at the odd indices.
    return tuple(Marker(part) if index % 2 else part for index, part in enumerate(_MARKER.split(text)) if part)


def reply_text(reply: Pieces | None) -> str:
    """Return a reply's text, without its thinking or markers."""
    return "".join(piece for piece in without_thinking_pieces(reply or ()) if isinstance(piece, str)).strip()
