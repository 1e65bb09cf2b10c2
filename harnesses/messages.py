"""Text with boundaries that text cannot forge: a marker is a special token, never a string that looks like one."""

from dataclasses import dataclass
from typing import NamedTuple


class Marker(NamedTuple):
    text: str


Pieces = tuple[str | Marker, ...]

THINK, END_THINK = Marker("<think>"), Marker("</think>")
CALL, END_CALL = Marker("<tool_call>"), Marker("</tool_call>")
RESULT, END_RESULT = Marker("<tool_response>"), Marker("</tool_response>")
MARKERS = (THINK, END_THINK, CALL, END_CALL, RESULT, END_RESULT)


@dataclass(frozen=True)
class Opening:
    system: str
    user: str


@dataclass(frozen=True)
class Transcript:
    opening: Opening
    turns: tuple[Pieces, ...]
    """The assistant's first, then each side in turn."""


@dataclass(frozen=True)
class Turn:
    """An assistant turn taken apart."""

    reply: str
    calls: tuple[str | None, ...]
    """The text of each call, or None for one that was never closed."""


def parse_turn(pieces: Pieces) -> Turn:
    reply: list[str] = []
    calls: list[str | None] = []
    inside: Marker | None = None
    body = ""
    for piece in pieces:
        if inside is None and piece in (THINK, CALL):
            inside, body = (THINK if piece == THINK else CALL), ""
        elif (inside, piece) in ((THINK, END_THINK), (CALL, END_CALL)):
            calls += [body] if inside == CALL else []
            inside = None
        elif inside is not None:
            body += piece if isinstance(piece, str) else piece.text
        elif isinstance(piece, str):
            reply.append(piece)
    return Turn("".join(reply).strip(), (*calls, None) if inside == CALL else tuple(calls))


def results(observations: list[str]) -> Pieces:
    return tuple(piece for text in observations for piece in (RESULT, text, END_RESULT))
