"""The interface of a call format, and the parsing that the formats share."""

import abc
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ninefold.data.reading.cells import check_json
from ninefold.envs.types import Call, Tool, ToolError
from ninefold.harnesses.messages import (
    CALL,
    END_CALL,
    END_RESULT,
    RESULT,
    Pieces,
    ToolResult,
    Turn,
    without_thinking_pieces,
)

ToolsByName = Mapping[str, Tool]
WRONG_FORMAT = "that is not the call format in use here"


class CallFormat(abc.ABC):
    """Writes and parses tool calls, and writes their results."""

    instruction: str
    """The sentence in the system prompt that says how to write a call."""

    @abc.abstractmethod
    def render(self, calls: Sequence[Call]) -> Pieces:
        """Write calls as a policy would."""

    def parse(self, pieces: Pieces, tools: ToolsByName) -> Turn:
        """Split a turn into its reply, which is the text before the first marker, and its calls.

        It never raises: a call that cannot be parsed becomes a ToolError, which ends the list of calls.
        """
        pieces = without_thinking_pieces(pieces)
        first_marker = next((index for index, piece in enumerate(pieces) if not isinstance(piece, str)), len(pieces))
        reply = "".join(map(str, pieces[:first_marker])).strip()
        if first_marker == len(pieces):
            return Turn(reply)
        calls: list[Call | ToolError] = []
        try:
            for call in self._parse_calls(pieces[first_marker:], tools):
                calls.append(call)
        except ToolError as error:
            calls.append(error)
        return Turn(reply, tuple(calls))

    def results(self, results: Sequence[ToolResult]) -> Pieces:
        """Write tool results as an observation shows them."""
        return tuple(piece for result in results for piece in (RESULT, result.text, END_RESULT))

    @abc.abstractmethod
    def _parse_calls(self, pieces: Pieces, tools: ToolsByName) -> Iterator[Call]:
        """Yield at least one call from `pieces`, which start with a marker, or raise ToolError."""


def call_bodies(pieces: Pieces) -> Iterator[str]:
    """Yield the text inside each `<tool_call>` ... `</tool_call>`. Text between two calls is ignored."""
    body: str | None = None
    for piece in pieces:
        if isinstance(piece, str):
            if body is not None:
                body += piece
        elif body is None and piece == CALL:
            body = ""
        elif body is not None and piece == END_CALL:
            yield body
            body = None
        else:
            raise ToolError(WRONG_FORMAT)
    if body is not None:
        raise ToolError("the call was not closed")


def load_json(text: str) -> Any:
    """Parse JSON that a policy wrote, or raise ToolError."""
    try:
        value = json.loads(text, parse_constant=_finite, parse_float=_finite)
        check_json(value)
    except (ValueError, RecursionError):
        raise ToolError("not valid JSON") from None
    return value


def _finite(text: str) -> float:
    """Read a number. JSON has no NaN or infinity, though Python reads them, and reads 1e999 as one."""
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is not finite")
    return number
