"""The renderer: messages to token ids and back, framed by the model's own chat template.

Sampled ids are decoded for the harness to read, and are never encoded again. `chat` is the model's own format. The
simulated formats write their calls inside plain turns, and reuse the text round such a turn (its "frames").
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ninefold.data.pictures.text import IN_WORDS
from ninefold.envs.general.grading.extraction import without_thinking
from ninefold.harnesses.chat.layout import FOLLOW_UP, REPLY, THOUGHT
from ninefold.harnesses.chat.native import NativeChat
from ninefold.harnesses.chat.template import ChatTemplate
from ninefold.harnesses.messages import (
    END_CALL,
    END_THINK,
    MARKERS,
    THINK,
    Marker,
    Message,
    Opening,
    Pieces,
    without_thinking_pieces,
)
from ninefold.harnesses.tokens.control_tokens import unguard
from ninefold.harnesses.tokens.picture_tokens import PictureFormat, PictureToken, has_pictures
from ninefold.harnesses.tokens.segments import TokenKind


def add_markers(tokenizer: Any, markers: Iterable[Marker] = MARKERS) -> dict[int, list[int]]:
    """Add the markers that a tokenizer lacks. Return each new id with the ids that spell its text."""
    missing = [marker.text for marker in markers if marker.text not in tokenizer.get_added_vocab()]
    spellings = [tokenizer.encode(text, add_special_tokens=False) for text in missing]
    tokenizer.add_tokens(missing, special_tokens=True)
    return dict(zip(tokenizer.convert_tokens_to_ids(missing), spellings, strict=True))


class Renderer:
    """Encodes prompts, observations and scripted turns, and decodes sampled turns.

    Text is never encoded to a control token, whatever it spells. Only a `Marker` is.
    """

    def __init__(
        self,
        tokenizer: Any,
        stop_ids: Iterable[int] = (),
        template: ChatTemplate | None = None,
        pictures: PictureFormat | None = None,
    ) -> None:
        """`tokenizer` is transformers'. A marker that it lacks is spelt as text. `stop_ids` also end a turn."""
        self.tokenizer = tokenizer
        self.pictures = pictures
        """How the model's prompts write a picture, or None if it reads none."""
        self.vocabulary_size = max(tokenizer.get_vocab().values()) + 1
        self.chat = NativeChat(tokenizer, template or ChatTemplate.of(tokenizer), pictures)
        self._decoder = tokenizer.backend_tokenizer
        self._control = self.chat.control
        self._markers = {self._control.ids[each.text]: each for each in MARKERS if each.text in self._control.ids}
        """By id, the markers that harnesses use."""
        self.end_of_turn: int = self.chat.end_ids[0]
        self.stop_ids = frozenset({*self.chat.end_ids, tokenizer.eos_token_id, *stop_ids} - {None})

        self._reply_frames = self.chat.turn_text(Message("assistant", REPLY)).split(REPLY)
        before_reply = self.chat.turn_text(Message("assistant", REPLY, THOUGHT)).partition(REPLY)[0]
        self._thinking_frames = before_reply.split(THOUGHT)
        user_turn = self.chat.observation_text(Message("assistant"), [Message("user", FOLLOW_UP)])
        self._observation_frames = user_turn.split(FOLLOW_UP)

        layout = self.chat.layout
        self._thinks_in_text = not self._control.pattern.search(layout.think)
        """Whether the tags round thinking are no tokens here, so that only a grader can find them."""
        self.opens_thinking = self.chat.opens_thinking and not self._thinks_in_text
        """Whether a turn begins inside a thinking block that a control token has opened."""
        self.thinking_prefix = layout.think if self.chat.opens_thinking else ""
        """The `<think>` that the template has written when a turn begins, be it a token or text; else empty."""
        self.thinks = self.chat.thinks
        self._thinking_tags = [
            self._control.encode(tag, layout.end_of_turn) for tag in (layout.think, layout.end_think)
        ]
        self._call_openers = {self._control.ids[text] for text in self.chat.call_openers}

    def __reduce__(self) -> tuple[Any, ...]:
        return Renderer, (self.tokenizer, self.stop_ids, self.chat.template, self.pictures)

    def with_template(self, template: ChatTemplate) -> "Renderer":
        """Return the same model's renderer under another template."""
        return Renderer(self.tokenizer, self.stop_ids, template, self.pictures)

    # Encoding

    def opening(self, opening: Opening) -> list[int]:
        """Encode everything before the first sampled token. With no system prompt, the template may write its own."""
        return self.chat.prompt([Message("system", opening.system), Message("user", opening.user)])

    def observation(self, pieces: Pieces) -> list[int]:
        """Encode everything between the assistant's end-of-turn token and its next sampled token."""
        before, after = self._observation_frames
        text = before + self._control.join(pieces, shown=True) + after
        return self._control.encode(text, self.chat.layout.end_of_turn)

    def turn(self, pieces: Pieces) -> list[int]:
        """Encode a scripted assistant turn as the policy would have sampled it, through its end-of-turn token."""
        lead, ending = self._reply_frames
        if pieces[:1] == (THINK,) and END_THINK in pieces:
            close = pieces.index(END_THINK)
            if self.chat.can_think:
                before, after = self._thinking_frames
                lead = before + self._control.join(pieces[1:close]) + after
            pieces = pieces[close + 1 :]
        return self._control.encode(lead + self._control.join(pieces) + ending, self.chat.generation_prompt)

    def sft_turn(self, pieces: Pieces) -> tuple[list[int], list[int]]:
        """Encode a turn for SFT. Return a prefix that is only context, and then the tokens to train on.

        The prefix is empty unless a reasoning model's turn has no thinking. It is then the empty thinking block, since
        training on that would teach the model to stop thinking.
        """
        reply = without_thinking_pieces(pieces)
        has_thinking = _text_length(pieces) > _text_length(reply)
        if has_thinking or not self.thinks:
            return [], self.turn(pieces)
        tokens = self.turn(reply)
        given = self.chat.empty_thinking_length(tokens)
        return tokens[:given], tokens[given:]

    def plain(self, text: str) -> list[int]:
        """Encode text with no chat framing and no control token."""
        return list(self._control.encode_text(text))

    # Decoding

    def read_turn(self, tokens: Sequence[int]) -> Pieces:
        """Decode a sampled turn into text and markers, without its framing or its end-of-turn token."""
        text = self._control.decode([token for token in tokens if token not in self.stop_ids])
        pieces: list[str | Marker] = []
        if not self._thinks_in_text:
            thinking, text = self.chat.split_thinking(text)
            if thinking is not None:
                pieces += (THINK, thinking, END_THINK)
        reply_header = self.chat.layout.reply_header
        if reply_header:
            text = text.lstrip().removeprefix(reply_header)
        # The control tokens are at the odd indices.
        for index, part in enumerate(self._control.pattern.split(text)):
            if index % 2 and Marker(part) in MARKERS:
                pieces.append(Marker(part))
            elif part:
                pieces.append(unguard(part))
        return tuple(pieces)

    def kinds(self, turn: Sequence[int]) -> Iterator[int]:
        """Label each of a turn's tokens as thinking, answer, call or boundary. Later tokens change no label."""
        think, end_think = ([], []) if self._thinks_in_text else self._thinking_tags
        channel = TokenKind.THINKING if self.opens_thinking else TokenKind.ANSWER
        for end, token in enumerate(turn, 1):
            kind = channel
            if token in self.stop_ids:
                kind = TokenKind.BOUNDARY
            elif channel is TokenKind.ANSWER and _ends_with(turn, end, think):
                kind = TokenKind.BOUNDARY
                channel = TokenKind.THINKING
            elif channel is TokenKind.THINKING and _ends_with(turn, end, end_think):
                kind = TokenKind.BOUNDARY
                channel = TokenKind.ANSWER
            elif channel is TokenKind.ANSWER and token in self._call_openers:
                kind = channel = TokenKind.CALL
            elif channel is TokenKind.CALL and self._markers.get(token) == END_CALL:
                channel = TokenKind.ANSWER
            yield int(kind)

    def marker(self, token: int) -> Marker | None:
        """Return the marker that a token id stands for, if any."""
        return self._markers.get(token)

    def visible(self, reply: str) -> str:
        """Return a reply as verifiers get it, without thinking that a model with no `<think>` token wrote as text."""
        if not self._thinks_in_text:
            return reply
        return without_thinking(self.thinking_prefix + reply).strip()

    def text(self, tokens: Sequence[int]) -> str:
        """Decode token ids, special tokens included. A picture's are written as one word."""
        if has_pictures(tokens):
            runs = itertools.groupby(tokens, lambda token: isinstance(token, PictureToken))
            return "".join(_in_words(run) if is_picture else self.text(list(run)) for is_picture, run in runs)
        return str(self._decoder.decode(tokens, skip_special_tokens=False))

    def texts(self, tokens: Sequence[int]) -> list[str]:
        """Return each token's part of `text(tokens)`. A character that takes several tokens goes with the last."""
        whole = self.text(tokens)
        parts = []
        start = 0  # The first token whose text is not yet in `parts`.
        offset = 0  # Where in `whole` that text starts.
        for end in range(1, len(tokens) + 1):
            if end == len(tokens):
                part = whole[offset:]
            else:
                # A token alone can lose its leading space, so it is decoded after the one before.
                previous = max(start - 1, 0)
                previous_text = self.text(tokens[previous:start])
                part = self.text(tokens[previous:end])[len(previous_text) :]
            if whole.startswith(part, offset):
                parts.append(part)
                start = end
                offset += len(part)
            else:
                parts.append("")
        return parts


def _in_words(tokens: Iterable[int]) -> str:
    return IN_WORDS * sum(isinstance(token, PictureToken) and not token.row for token in tokens)


def _ends_with(tokens: Sequence[int], end: int, tag: list[int]) -> bool:
    return bool(tag) and tokens[end - 1] == tag[-1] and list(tokens[max(end - len(tag), 0) : end]) == tag


def _text_length(pieces: Pieces) -> int:
    return sum(len(piece.strip()) for piece in pieces if isinstance(piece, str))
