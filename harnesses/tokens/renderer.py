"""The renderer: messages to token ids and back, framed by the model's own chat template.

Sampled ids are decoded for the harness to read, and are never encoded again. So the template is not applied to whole
conversations. It is applied once, to placeholders, and the text around those (the "frames") is reused for every turn.
"""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from tokenizers import Tokenizer

from ninefold.core.errors import InputError, first_line
from ninefold.envs.general.grading.extraction import without_thinking
from ninefold.harnesses.messages import END_THINK, MARKERS, THINK, Marker, Opening, Pieces, without_thinking_pieces

_PLACEHOLDER = "NinefoldSlot"


def add_markers(tokenizer: Any) -> dict[int, list[int]]:
    """Add the markers that a tokenizer lacks. Return each new id with the ids that spell its text."""
    missing = [marker.text for marker in MARKERS if marker.text not in tokenizer.get_added_vocab()]
    spellings = [tokenizer.encode(text, add_special_tokens=False) for text in missing]
    tokenizer.add_tokens(missing, special_tokens=True)
    return dict(zip(tokenizer.convert_tokens_to_ids(missing), spellings, strict=True))


class Renderer:
    """Encodes prompts, observations and scripted turns, and decodes sampled turns.

    Text is never encoded to a special token, whatever it spells. Only a `Marker` is.
    """

    def __init__(self, tokenizer: Any, stop_ids: Iterable[int] = ()) -> None:
        """`tokenizer` is transformers'. A marker that it lacks is spelt as text. `stop_ids` also end a turn."""
        self.tokenizer = tokenizer
        self.vocabulary_size = max(tokenizer.get_vocab().values()) + 1
        self._decoder = tokenizer.backend_tokenizer
        self._text_encoder = _without_added_tokens(tokenizer.backend_tokenizer)
        self._encode_text = functools.lru_cache(maxsize=1 << 14)(self._encode_text_uncached)
        self._special_ids = {Marker(text): id for text, id in tokenizer.get_added_vocab().items()}
        """Every added token's id, the chat template's own included."""
        self._markers = {self._special_ids[marker]: marker for marker in MARKERS if marker in self._special_ids}
        """By id, the markers that harnesses use."""

        # The frames of an episode's opening, without a system message and with one.
        self._user_frames = self._read_frames("user")
        try:
            self._system_frames = self._read_frames("system", "user")
        except InputError:
            # With no system turn, the system prompt leads the user's.
            before_user, after_user = self._user_frames
            self._system_frames = [before_user, ("\n\n",), after_user]

        # The frames of an observation. The first special token after a reply is the one that ends the turn.
        _, _, after_reply, self._generation_prompt = self._read_frames("user", "assistant", "user")
        self._before_observation = after_reply
        self.end_of_turn = tokenizer.eos_token_id
        for index, piece in enumerate(after_reply):
            if isinstance(piece, Marker):
                self.end_of_turn = self._encode((piece,))[0]
                self._before_observation = after_reply[index + 1 :]
                break
        if self.end_of_turn is None:
            raise InputError("model: neither its chat template nor its tokenizer has a token that ends a turn")
        self.stop_ids = frozenset({self.end_of_turn, tokenizer.eos_token_id, *stop_ids} - {None})

        # What the template does about thinking.
        self.opens_thinking = THINK in self._generation_prompt and END_THINK not in self._generation_prompt
        """Whether a turn begins inside a thinking block that a special token has opened."""
        prompt_text = "".join(piece if isinstance(piece, str) else piece.text for piece in self._generation_prompt)
        closes_thinking = END_THINK.text in prompt_text
        self.thinking_prefix = THINK.text if THINK.text in prompt_text and not closes_thinking else ""
        """The `<think>` that the template has written when a turn begins, be it a special token or text; else empty."""
        mentions_thinking = bool(self.thinking_prefix) or END_THINK.text in str(tokenizer.chat_template)
        self.thinks = mentions_thinking and not closes_thinking
        """Whether this is a reasoning model, to judge by its chat template."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Renderer, (self.tokenizer, self.stop_ids)

    # Encoding

    def opening(self, opening: Opening) -> list[int]:
        """Encode everything before the first sampled token. With no system prompt, the template may write its own."""
        if not opening.system:
            before_user, after_user = self._user_frames
            return self._encode((*before_user, opening.user, *after_user))
        before_system, before_user, after_user = self._system_frames
        return self._encode((*before_system, opening.system, *before_user, opening.user, *after_user))

    def observation(self, pieces: Pieces) -> list[int]:
        """Encode everything between the assistant's end-of-turn token and its next sampled token."""
        return self._encode((*self._before_observation, *pieces, *self._generation_prompt))

    def turn(self, pieces: Pieces) -> list[int]:
        """Encode a scripted assistant turn as the policy would have sampled it, through its end-of-turn token."""
        # Where the template has opened a thinking block, the turn goes on inside it, or closes it at once.
        if self.thinking_prefix:
            pieces = pieces[1:] if pieces[:1] == (THINK,) else (END_THINK, *pieces)
        return [*self._encode(pieces), self.end_of_turn]

    def sft_turn(self, pieces: Pieces) -> tuple[list[int], list[int]]:
        """Encode a turn for SFT. Return a prefix that is only context, and then the tokens to train on.

        The prefix is empty unless a reasoning model's turn has no thinking. It is then the empty thinking block, since
        training on that would teach the model to stop thinking.
        """
        reply = without_thinking_pieces(pieces)
        has_thinking = _text_length(pieces) > _text_length(reply)
        if has_thinking or not self.thinks or END_THINK not in self._special_ids:
            return [], self.turn(pieces)
        tokens = self.turn((THINK, END_THINK, *reply))
        prefix_length = tokens.index(self._special_ids[END_THINK]) + 1
        return tokens[:prefix_length], tokens[prefix_length:]

    def plain(self, text: str) -> list[int]:
        """Encode text with no chat framing and no special token."""
        return list(self._encode_text_uncached(text))

    # Decoding

    def read_turn(self, tokens: Sequence[int]) -> Pieces:
        """Decode a sampled turn into text and markers, without its end-of-turn token."""
        pieces: list[str | Marker] = [THINK] if self.opens_thinking else []
        body = (token for token in tokens if token not in self.stop_ids)
        for is_marker, run in itertools.groupby(body, self._markers.__contains__):
            if is_marker:
                pieces += [self._markers[token] for token in run]
            else:
                pieces.append(self.text(list(run)))
        return tuple(pieces)

    def marker(self, token: int) -> Marker | None:
        """Return the marker that a token id stands for, if any."""
        return self._markers.get(token)

    def visible(self, reply: str) -> str:
        """Return a reply as verifiers get it, without thinking that a model with no `<think>` token wrote as text."""
        if THINK in self._special_ids:
            return reply
        return without_thinking(self.thinking_prefix + reply).strip()

    def text(self, tokens: Sequence[int]) -> str:
        """Decode token ids, special tokens included."""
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

    def _encode(self, pieces: Pieces) -> list[int]:
        """Encode each marker as its special token, and each run of text between markers as a whole."""
        tokens: list[int] = []
        text = ""
        for piece in pieces:
            if isinstance(piece, str):
                text += piece
            elif piece not in self._special_ids:
                text += piece.text
            else:
                tokens += (*self._encode_text(text), self._special_ids[piece])
                text = ""
        return [*tokens, *self._encode_text(text)]

    def _encode_text_uncached(self, text: str) -> tuple[int, ...]:
        return tuple(self._text_encoder.encode(text, add_special_tokens=False).ids)

    def _read_frames(self, *roles: str) -> list[Pieces]:
        """Return what the chat template writes before, between and after the contents of messages with these roles."""
        placeholders = [f"{_PLACEHOLDER}{index}" for index in range(len(roles))]
        messages = [{"role": role, "content": content} for role, content in zip(roles, placeholders, strict=True)]
        try:
            text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # A template is a program and may raise anything.
            raise InputError(f"model: needs a working chat template: {first_line(error)}") from error
        any_placeholder = rf"{_PLACEHOLDER}\d"
        if re.findall(any_placeholder, text) != placeholders:
            raise InputError("model: its chat template does not write each message once, in order")
        return [self._split_at_special_tokens(frame) for frame in re.split(any_placeholder, text)]

    def _split_at_special_tokens(self, frame: str) -> Pieces:
        """Find the special tokens in the template's own text. No other text may be read this way."""
        longest_first = sorted((marker.text for marker in self._special_ids), key=len, reverse=True)
        any_special = "|".join(map(re.escape, longest_first))
        # The matches are at the odd indices.
        parts = re.split(f"({any_special})", frame)
        return tuple(Marker(part) if index % 2 else part for index, part in enumerate(parts) if part)


def _without_added_tokens(tokenizer: Tokenizer) -> Tokenizer:
    """Return a copy of a tokenizer that has no way to turn text into a special token."""
    settings = json.loads(tokenizer.to_str())
    settings |= {"added_tokens": [], "truncation": None, "padding": None}
    return Tokenizer.from_str(json.dumps(settings))


def _text_length(pieces: Pieces) -> int:
    return sum(len(piece.strip()) for piece in pieces if isinstance(piece, str))
