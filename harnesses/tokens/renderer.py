"""Pieces to token ids and back, framed by the model's own chat template.

Sampled ids are decoded for the harness to read, and are never encoded again.
"""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from tokenizers import Tokenizer

from ninefold.core.errors import InputError, first_line
from ninefold.envs.general import answers
from ninefold.harnesses.messages import END_THINK, MARKERS, THINK, Marker, Opening, Pieces, without_thinking

_SLOT = "NinefoldSlot"


def add_markers(tokenizer: Any) -> dict[int, list[int]]:
    """Give the tokenizer the markers that it lacks. Returns each new id with the ids that used to spell it."""
    missing = [marker.text for marker in MARKERS if marker.text not in tokenizer.get_added_vocab()]
    spellings = [tokenizer.encode(text, add_special_tokens=False) for text in missing]
    tokenizer.add_tokens(missing, special_tokens=True)
    return dict(zip(tokenizer.convert_tokens_to_ids(missing), spellings, strict=True))


class Renderer:
    def __init__(self, tokenizer: Any, stop_ids: Iterable[int] = ()) -> None:
        """`tokenizer` is transformers'. A marker that it lacks is spelt as text. `stop_ids` also end a turn."""
        self.tokenizer = tokenizer
        self._whole = tokenizer.backend_tokenizer
        self._ids = {Marker(text): id for text, id in tokenizer.get_added_vocab().items()}
        self._markers = {self._ids[marker]: marker for marker in MARKERS if marker in self._ids}
        # Without its added tokens, the tokenizer has no way to turn text into a boundary.
        bare: dict[str, Any] = {"added_tokens": [], "truncation": None, "padding": None}
        self._plain = Tokenizer.from_str(json.dumps(json.loads(self._whole.to_str()) | bare))
        self._encode_text = functools.lru_cache(maxsize=1 << 14)(self._encode_text_uncached)

        self._user_only = self._frames("user")
        try:
            self._head, self._before_task, self._first_cue = self._frames("system", "user")
        except InputError:
            # With no system turn, the system prompt leads the user's.
            (self._head, self._first_cue), self._before_task = self._user_only, ("\n\n",)
        *_, after_reply, self._cue = self._frames("user", "assistant", "user")
        end = next((index for index, piece in enumerate(after_reply) if isinstance(piece, Marker)), -1)
        self._before_observation = after_reply[end + 1 :]
        self.end_of_turn = tokenizer.eos_token_id if end < 0 else self._encode(after_reply[end : end + 1])[0]
        if self.end_of_turn is None:
            raise InputError("model: neither its chat template nor its tokenizer has a token that ends a turn")
        self.stop_ids = frozenset({self.end_of_turn, tokenizer.eos_token_id, *stop_ids} - {None})
        self.opens_thinking = THINK in self._cue and END_THINK not in self._cue
        cue = "".join(piece if isinstance(piece, str) else piece.text for piece in self._cue)
        self.thinking_cue = THINK.text if THINK.text in cue and END_THINK.text not in cue else ""
        """The tag that the template has written when a turn begins, whether or not it is a token of its own."""
        knows_thinking = bool(self.thinking_cue) or END_THINK.text in str(tokenizer.chat_template)
        self.thinks = knows_thinking and END_THINK.text not in cue
        """Whether this is a reasoning model, to judge by its chat template."""
        self.vocabulary_size = max(tokenizer.get_vocab().values()) + 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Renderer, (self.tokenizer, self.stop_ids)

    def marker(self, token: int) -> Marker | None:
        return self._markers.get(token)

    def opening(self, opening: Opening) -> list[int]:
        """Everything before the first sampled token. With no system prompt, the template may write its own."""
        if not opening.system:
            head, cue = self._user_only
            return self._encode((*head, opening.user, *cue))
        return self._encode((*self._head, opening.system, *self._before_task, opening.user, *self._first_cue))

    def observation(self, pieces: Pieces) -> list[int]:
        """Everything between the assistant's end-of-turn token and its next sampled token."""
        return self._encode((*self._before_observation, *pieces, *self._cue))

    def turn(self, pieces: Pieces) -> list[int]:
        """A written assistant turn, as the policy would have sampled it."""
        if self.thinking_cue:
            pieces = pieces[1:] if pieces[:1] == (THINK,) else (END_THINK, *pieces)
        return [*self._encode(pieces), self.end_of_turn]

    def shown_turn(self, pieces: Pieces) -> tuple[list[int], list[int]]:
        """A turn to imitate: the tokens that are only given, and then those that are trained.

        Where a reasoning model's turn has no thinking, the empty block is given. Training it would teach the model
        to stop thinking.
        """
        reply = without_thinking(pieces)
        thought = _characters(pieces) > _characters(reply)
        if thought or not self.thinks or END_THINK not in self._ids:
            return [], self.turn(pieces)
        tokens = self.turn((THINK, END_THINK, *reply))
        end = tokens.index(self._ids[END_THINK]) + 1
        return tokens[:end], tokens[end:]

    def read_turn(self, tokens: Sequence[int]) -> Pieces:
        pieces: list[str | Marker] = [THINK] if self.opens_thinking else []
        body = (token for token in tokens if token not in self.stop_ids)
        for is_marker, run in itertools.groupby(body, self._markers.__contains__):
            ids = list(run)
            pieces += [self._markers[token] for token in ids] if is_marker else [self.text(ids)]
        return tuple(pieces)

    def visible(self, reply: str) -> str:
        """A reply as verifiers get it. A model with no token for `<think>` writes its thinking as text."""
        return reply if THINK in self._ids else answers.without_thinking(self.thinking_cue + reply).strip()

    def text(self, tokens: Sequence[int]) -> str:
        return str(self._whole.decode(tokens, skip_special_tokens=False))

    def texts(self, tokens: Sequence[int]) -> list[str]:
        """`text`, cut at the tokens. A character that several of them spell goes with the last."""
        whole, pieces, start, used = self.text(tokens), [], 0, 0
        for end in range(1, len(tokens) + 1):
            # A token alone can lose its leading space, so it is read after the one before.
            before = max(start - 1, 0)
            piece = self.text(tokens[before:end])[len(self.text(tokens[before:start])) :]
            if end == len(tokens):
                piece = whole[used:]
            if whole.startswith(piece, used):
                start, used = end, used + len(piece)
            pieces.append(piece if start == end else "")
        return pieces

    def plain(self, text: str) -> list[int]:
        """Whatever it spells, no token is a marker."""
        return list(self._encode_text_uncached(text))

    def _encode(self, pieces: Pieces) -> list[int]:
        tokens: list[int] = []
        text = ""
        for piece in pieces:
            if isinstance(piece, str):
                text += piece
            elif piece not in self._ids:
                text += piece.text
            else:
                tokens += (*self._encode_text(text), self._ids[piece])
                text = ""
        return [*tokens, *self._encode_text(text)]

    def _encode_text_uncached(self, text: str) -> tuple[int, ...]:
        return tuple(self._plain.encode(text, add_special_tokens=False).ids)

    def _frames(self, *roles: str) -> list[Pieces]:
        """What the chat template writes before, between and after the messages' contents."""
        messages = [{"role": role, "content": f"{_SLOT}{index}"} for index, role in enumerate(roles)]
        try:
            text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # A template is a program and may raise anything.
            raise InputError(f"model: needs a working chat template: {first_line(error)}") from error
        if re.findall(rf"{_SLOT}\d", text) != [message["content"] for message in messages]:
            raise InputError("model: its chat template does not write each message once, in order")
        added = "|".join(re.escape(marker.text) for marker in sorted(self._ids, key=lambda m: -len(m.text)))
        return [
            tuple(Marker(part) if odd % 2 else part for odd, part in enumerate(re.split(f"({added})", frame)) if part)
            for frame in re.split(rf"{_SLOT}\d", text)
        ]


def _characters(pieces: Pieces) -> int:
    return sum(len(piece.strip()) for piece in pieces if isinstance(piece, str))
