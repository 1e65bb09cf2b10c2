"""Text with boundaries that text cannot forge: a marker is a special token, never a string that looks like one."""

from dataclasses import dataclass
from typing import NamedTuple

from ninefold.envs.types import Call, ToolError


class Marker(NamedTuple):
    text: str


Pieces = tuple[str | Marker, ...]

THINK, END_THINK = Marker("<think>"), Marker("</think>")
CALL, END_CALL = Marker("<tool_call>"), Marker("</tool_call>")
RESULT, END_RESULT = Marker("<tool_response>"), Marker("</tool_response>")
CALL_LIST = Marker("<|tool_call|>")
OPEN, SEP, CLOSE = Marker("<|open|>"), Marker("<|sep|>"), Marker("<|close|>")
MARKERS = (THINK, END_THINK, CALL, END_CALL, RESULT, END_RESULT, CALL_LIST, OPEN, SEP, CLOSE)
CALL_OPENERS = (CALL, CALL_LIST, OPEN)


@dataclass(frozen=True)
class Opening:
    system: str
    user: str


@dataclass(frozen=True)
class Turn:
    """An assistant turn taken apart."""

    reply: str
    calls: tuple[Call | ToolError, ...] = ()
    """Each call, or what is wrong with the way that it was written."""


@dataclass(frozen=True)
class ToolResult:
    tool: str
    text: str


def said(text: str, thinking: str | None) -> Pieces:
    return (text,) if thinking is None else (THINK, thinking, END_THINK, text)


def without_thinking(pieces: Pieces) -> Pieces:
    kept, thinking = [], False
    for piece in pieces:
        if piece in (THINK, END_THINK):
            thinking = piece == THINK
        elif not thinking:
            kept.append(piece)
    return tuple(kept)
