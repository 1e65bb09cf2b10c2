"""Reading a segment back as a conversation, for a model that has another tokenizer."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from ninefold.envs.types import Call
from ninefold.harnesses.chat.native import NativeChat, ToolSpec
from ninefold.harnesses.chat.turn_formats import NativeTurns
from ninefold.harnesses.formats import FORMATS
from ninefold.harnesses.harness import NATIVE
from ninefold.harnesses.messages import END_THINK, THINK, Message, Opening, Pieces, ToolResult
from ninefold.harnesses.prompts import join_paragraphs
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tokens.segments import Segment

_HERMES = FORMATS["hermes"]
"""What another model reads and writes in place of the student's native format."""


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
        self.chat = _TranscribedChat(renderer.chat, self._remember)

    def observation(self, pieces: Pieces) -> list[int]:
        return self._remember(super().observation(pieces), pieces)

    def turn(self, pieces: Pieces) -> list[int]:
        return self._remember(super().turn(pieces), pieces)

    def transcribed_turn(self, reply: Pieces, format_name: str) -> tuple[list[int], list[int]]:
        """Encode the other model's reply as `sft_turn` does, under a harness with this call format."""
        if format_name != NATIVE:
            return self.sft_turn(reply)
        prefix, tokens = NativeTurns(self).sft_turn([_as_message(reply)])
        self._remember([*prefix, *tokens], reply)
        return prefix, tokens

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


class _TranscribedChat(NativeChat):
    """The native format, which also hands `remember` each prompt and observation as Hermes would write it."""

    def __init__(self, chat: NativeChat, remember: Callable[[list[int], Opening | Pieces], list[int]]) -> None:
        vars(self).update(vars(chat))
        self._remember = remember

    def prompt(self, messages: Sequence[Message], tools: Sequence[ToolSpec] = (), **variables: Any) -> list[int]:
        system, user = messages
        paragraphs = [system.text]
        if tools:
            declarations = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
            paragraphs = [f"Tools:\n{declarations}", _HERMES.instruction, *paragraphs]
        opening = Opening(join_paragraphs(paragraphs), user.text)
        return self._remember(super().prompt(messages, tools, **variables), opening)

    def turn(self, message: Message) -> list[int]:
        return self._remember(super().turn(message), (message.text,))

    def observation(self, after: Message, messages: Sequence[Message]) -> list[int]:
        results = [ToolResult("", message.text) for message in messages if message.role == "tool"]
        notes = [message.text for message in messages if message.role != "tool"]
        return self._remember(super().observation(after, messages), (*_HERMES.results(results), *notes))


def _as_message(reply: Pieces) -> Message:
    """Read a reply in Hermes's format. The native one cannot write a malformed call, so that is left out."""
    turn = _HERMES.parse(reply, {})
    thinking = None
    if reply[:1] == (THINK,) and END_THINK in reply:
        thinking = "".join(piece for piece in reply[: reply.index(END_THINK)] if isinstance(piece, str)).strip()
    return Message("assistant", turn.reply, thinking, tuple(call for call in turn.calls if isinstance(call, Call)))
