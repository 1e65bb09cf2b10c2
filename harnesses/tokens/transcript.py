"""Reading a segment back as a conversation, for a model that has another tokenizer."""

from collections import defaultdict

from ninefold.harnesses.messages import Opening, Pieces
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tokens.segments import Segment


class Transcriber(Renderer):
    """A renderer that remembers each message that it encodes, and so can turn a segment back into messages.

    A segment that it wrote is a chain of those encodings, even after compaction.
    """

    def __init__(self, renderer: Renderer) -> None:
        # Shares the renderer's tokenizers and frames, which are slow to build.
        vars(self).update(vars(renderer))
        self._messages: dict[tuple[int, ...], Opening | Pieces] = {}
        """Each message, by its token ids."""
        self._lengths: dict[int, set[int]] = defaultdict(set)
        """The lengths of those encodings, by their first token."""

    def opening(self, opening: Opening) -> list[int]:
        return self._remember(super().opening(opening), opening)

    def observation(self, pieces: Pieces) -> list[int]:
        return self._remember(super().observation(pieces), pieces)

    def turn(self, pieces: Pieces) -> list[int]:
        return self._remember(super().turn(pieces), pieces)

    def conversation(self, segment: Segment) -> tuple[str, tuple[Pieces, ...]]:
        """Return a segment's system prompt, and its turns, which alternate between the user and the assistant."""
        tokens = tuple(segment.tokens)
        messages = []
        start = 0
        while start < len(tokens):
            candidates = [tokens[start : start + length] for length in self._lengths[tokens[start]]]
            longest = max((candidate for candidate in candidates if candidate in self._messages), key=len)
            messages.append(self._messages[longest])
            start += len(longest)
        opening, *rest = messages
        assert isinstance(opening, Opening)
        first_turn = (opening.user,)
        later_turns = [message for message in rest if not isinstance(message, Opening)]
        return opening.system, (first_turn, *later_turns)

    def _remember(self, tokens: list[int], message: Opening | Pieces) -> list[int]:
        self._messages[tuple(tokens)] = message
        self._lengths[tokens[0]].add(len(tokens))
        return tokens
