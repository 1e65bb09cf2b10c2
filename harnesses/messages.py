"""Messages as text and markers. A marker is a special token, so no text can forge the boundary that it marks."""

from dataclasses import dataclass
from typing import NamedTuple

from ninefold.data.pictures.text import holding
from ninefold.envs.types import Call, ToolError


class Marker(NamedTuple):
    """A special token, as opposed to a string that is spelt like one."""

    text: str


Pieces = tuple[str | Marker, ...]
"""A message's content: plain text and markers, in order."""

THINK = Marker("<think>")
END_THINK = Marker("</think>")
CALL = Marker("<tool_call>")
END_CALL = Marker("</tool_call>")
RESULT = Marker("<tool_response>")
END_RESULT = Marker("</tool_response>")
# Granite's.
CALL_LIST = Marker("<|tool_call|>")
# XTML's.
OPEN = Marker("<|open|>")
SEP = Marker("<|sep|>")
CLOSE = Marker("<|close|>")

MARKERS = (THINK, END_THINK, CALL, END_CALL, RESULT, END_RESULT, CALL_LIST, OPEN, SEP, CLOSE)
CALL_OPENERS = (CALL, CALL_LIST, OPEN)


@dataclass(frozen=True)
class Message:
    """One message of a conversation. Tool results follow their calls, in the same order."""

    role: str
    """`system`, `user`, `assistant` or `tool`."""
    text: str = ""
    thinking: str | None = None
    calls: tuple[Call, ...] = ()
    trained: bool = True
    """In SFT data, false for a reply that is only context, such as one with OpenAI's `weight: 0`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", holding(self.text))


@dataclass(frozen=True)
class Opening:
    """The messages before the first assistant turn."""

    system: str
    user: str


@dataclass(frozen=True)
class Turn:
    """A parsed assistant turn, without its thinking."""

    reply: str
    calls: tuple[Call | ToolError, ...] = ()
    """Each tool call, or the error that says why it could not be parsed."""


@dataclass(frozen=True)
class ToolResult:
    """What one tool call returned."""

    tool: str
    """The name that the model knows the tool by. Empty if the call named no real tool."""
    text: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", holding(self.text))


def with_thinking(text: str, thinking: str | None) -> Pieces:
    """Return a reply's pieces, led by a thinking block unless `thinking` is None."""
    return (text,) if thinking is None else (THINK, thinking, END_THINK, text)


def without_thinking_pieces(pieces: Pieces) -> Pieces:
    """Drop every thinking block, with its markers. One that is not closed runs to the end."""
    kept = []
    thinking = False
    for piece in pieces:
        if piece in (THINK, END_THINK):
            thinking = piece == THINK
        elif not thinking:
            kept.append(piece)
    return tuple(kept)
