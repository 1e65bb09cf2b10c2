"""Asking a model, wherever it runs."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from ninefold.harnesses.messages import MARKERS, Marker, Pieces, without_thinking
from ninefold.settings import setting

_MARKER = re.compile(f"({'|'.join(re.escape(marker.text) for marker in MARKERS)})")
_LOOKS_SPECIAL = re.compile(r"<(?=\||/?(?:think|tool_call|tool_response|s)>)")


@dataclass
class ChatConfig:
    model: str | None = None
    """A folder or a hub name; with `url`, the endpoint's name for it."""
    url: str | None = None
    """An OpenAI-compatible endpoint, up to and including `/v1`."""
    key_variable: str = "OPENAI_API_KEY"
    timeout: float = setting(120.0, above=0)
    retries: int = setting(3, least=0)
    concurrency: int = setting(8, least=1, most=1024)
    structured: bool = True
    """Whether the endpoint can hold a reply to a JSON schema."""
    max_context: int = setting(4096, least=16)
    """Of a local model."""


@dataclass(frozen=True)
class Ask:
    system: str
    turns: tuple[Pieces, ...]
    """The user's and the model's by turns. The user has the first and the last."""
    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    choices: tuple[str, ...] = ()
    """Decoding is held to one of these. None may begin with another."""


class Chat(Protocol):
    def answer(self, asks: Sequence[Ask]) -> list[Pieces | None]:
        """None where no reply could be had."""


def spelt(pieces: Pieces, known: Collection[Marker] = ()) -> Pieces:
    """Markers that a model does not know become text, and text that looks like one is broken with a space."""
    return tuple(
        _LOOKS_SPECIAL.sub("< ", piece) if isinstance(piece, str) else piece if piece in known else piece.text
        for piece in pieces
    )


def parsed(text: str) -> Pieces:
    """A model's reply, in which a marker is a marker however it was spelt."""
    return tuple(Marker(part) if odd % 2 else part for odd, part in enumerate(_MARKER.split(text)) if part)


def plain(reply: Pieces | None) -> str:
    return "".join(piece for piece in without_thinking(reply or ()) if isinstance(piece, str)).strip()
