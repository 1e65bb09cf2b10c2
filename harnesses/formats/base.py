"""What the call formats have in common."""

import abc
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ninefold.data.reading.values import check_json
from ninefold.envs.types import Call, Tool, ToolError
from ninefold.harnesses.messages import CALL, END_CALL, END_RESULT, RESULT, Pieces, ToolResult, Turn, without_thinking

Tools = Mapping[str, Tool]
WRONG_FORMAT = "that is not the call format in use here"


class CallFormat(abc.ABC):
    instruction: str

    @abc.abstractmethod
    def render(self, calls: Sequence[Call]) -> Pieces: ...

    def parse(self, pieces: Pieces, tools: Tools) -> Turn:
        """Never raises. The reply is the text before the first marker, and a fault ends the list of calls."""
        pieces = without_thinking(pieces)
        first = next((index for index, piece in enumerate(pieces) if not isinstance(piece, str)), len(pieces))
        calls: list[Call | ToolError] = []
        try:
            for call in self._calls(pieces[first:], tools) if pieces[first:] else ():
                calls.append(call)
        except ToolError as error:
            calls.append(error)
        return Turn("".join(map(str, pieces[:first])).strip(), tuple(calls))

    def results(self, results: Sequence[ToolResult]) -> Pieces:
        return tuple(piece for result in results for piece in (RESULT, result.text, END_RESULT))

    @abc.abstractmethod
    def _calls(self, pieces: Pieces, tools: Tools) -> Iterator[Call]:
        """`pieces` start with a marker. Yields at least one call, or raises ToolError."""


def enclosed(pieces: Pieces) -> Iterator[str]:
    """The text inside each pair of call markers."""
    body: str | None = None
    for piece in pieces:
        if isinstance(piece, str):
            body = None if body is None else body + piece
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
    try:
        value = json.loads(text, parse_constant=int)  # `int` refuses NaN and Infinity, which JSON lacks.
        check_json(value)
    except (ValueError, RecursionError):
        raise ToolError("not valid JSON") from None
    return value
