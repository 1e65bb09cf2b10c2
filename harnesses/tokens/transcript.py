"""Reading a segment back as a conversation, for a model that has another tokenizer."""

from collections import defaultdict

from ninefold.harnesses.messages import Opening, Pieces
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tokens.segments import Segment


class Transcriber(Renderer):
    """Remembers what it has encoded. A segment is a chain of those parts, even after compaction."""

    def __init__(self, renderer: Renderer) -> None:
        vars(self).update(vars(renderer))
        self._parts: dict[tuple[int, ...], Opening | Pieces] = {}
        self._lengths: dict[int, set[int]] = defaultdict(set)

    def opening(self, opening: Opening) -> list[int]:
        return self._remember(super().opening(opening), opening)

    def observation(self, pieces: Pieces) -> list[int]:
        return self._remember(super().observation(pieces), pieces)

    def turn(self, pieces: Pieces) -> list[int]:
        return self._remember(super().turn(pieces), pieces)

    def conversation(self, segment: Segment) -> tuple[str, tuple[Pieces, ...]]:
        """The system prompt, and then the user's and the assistant's turns."""
        tokens, start, parts = tuple(segment.tokens), 0, []
        while start < len(tokens):
            candidates = (tokens[start : start + length] for length in self._lengths[tokens[start]])
            found = max(filter(self._parts.__contains__, candidates), key=len)
            parts.append(self._parts[found])
            start += len(found)
        opening, *turns = parts
        assert isinstance(opening, Opening)
        return opening.system, ((opening.user,), *(turn for turn in turns if not isinstance(turn, Opening)))

    def _remember(self, tokens: list[int], part: Opening | Pieces) -> list[int]:
        self._parts[tuple(tokens)] = part
        self._lengths[tokens[0]].add(len(tokens))
        return tokens
