"""Control tokens, and text that cannot forge them.

A chat template is a program over strings, in which a control token and text that spells one look the same. So text is
*guarded* before a template sees it: a rare symbol goes inside each such spelling. In a guarded string, whatever still
spells a control token is one. Encoding removes the guards, and decoding puts them in.
"""

import functools
import itertools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer

from ninefold.core.settings import not_none
from ninefold.data.pictures.picture import DIGEST_LENGTH, Picture, held_picture
from ninefold.data.pictures.text import split_pictures
from ninefold.harnesses.chat.template import TemplateError
from ninefold.harnesses.messages import MARKERS, Pieces
from ninefold.harnesses.tokens.picture_tokens import PictureFormat, PictureToken

# They are printable, since some templates write a list with Python's `repr`.
ESCAPE = "\u2bfc"
_GUARD = f"{ESCAPE}\u2bfd"
_ESCAPED_ESCAPE = f"{ESCAPE}\u2bfe"
_PICTURE = f"{ESCAPE}\u2bff"
"""With a digest after it, this follows a placeholder through the template, to say whose it is."""
_PICTURE_DIGEST = re.compile(f"{_PICTURE}(.{{{DIGEST_LENGTH}}})")
_LONG_CHARACTERS = 2000
"""Few longer texts are cached, so that a server's memory stays bounded."""
_BRACKETS = (("<", ">"), ("</", ">"), ("[", "]"))


class NoEncoder(TemplateError):
    """A model that reads only text was to be shown a picture."""


class ControlTokens:
    """The added tokens of a tokenizer that mark boundaries. It turns guarded strings into token ids, and back."""

    def __init__(self, tokenizer: Any, template: str, pictures: PictureFormat | None = None) -> None:
        """`tokenizer` is transformers', and `template` is the source of its chat template."""
        self._pictures = pictures
        self._backend: Tokenizer = tokenizer.backend_tokenizer
        added = self._backend.get_added_tokens_decoder()
        self._tokens = {id: token for id, token in added.items() if _is_control(token, template)}
        self.ids = {token.content: id for id, token in self._tokens.items()}
        """Each control token's id, by its text."""
        longest_first = sorted(self.ids, key=len, reverse=True)
        any_token = "|".join(map(re.escape, longest_first)) or "(?!)"
        self.pattern = re.compile(f"({any_token})")
        self._beginnings = {text[:length] for text in self.ids for length in range(1, len(text))}
        self._longest = max(map(len, self.ids), default=0)
        self._unknown = tokenizer.unk_token_id

        # Many tokenizers add a space at the very start. Text that follows this stand-in token is not at the start.
        self._anchor = secrets.token_hex(16)
        self._text_encoder = _without(self._backend, self._tokens)
        self._text_encoder.add_tokens([AddedToken(self._anchor, normalized=False)])
        self._true_ids = {self._text_encoder.token_to_id(token.content): id for id, token in added.items()}
        self._encode_short = functools.lru_cache(maxsize=1 << 14)(self.encode_text)
        self._encode_long = functools.lru_cache(maxsize=32)(self.encode_text)
        self._adds_space = self._decode_after_token(self.encode_text("a", at_start=False)) == " a"

    def guard(self, value: Any) -> Any:
        """Guard a string, or every string and key in JSON-like data."""
        if isinstance(value, str):
            # Some templates make a tag of a schema's key.
            start = value[: self._longest]
            completes = any(self.pattern.match(left + start + right) for left, right in _BRACKETS)
            return (_GUARD if completes else "") + self._guard_text(value)
        if isinstance(value, Mapping):
            return {self.guard(key): self.guard(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.guard(item) for item in value]
        return value

    def guard_shown(self, text: str) -> str:
        """Guard a message that the model is shown. Unlike in `guard`, a reference becomes its picture."""
        first, *rest = split_pictures(text)
        return self.guard(first) + "".join(map(self._guard_part, rest))

    def join(self, pieces: Pieces, *, shown: bool = False) -> str:
        """Write text and markers as one guarded string. A marker that is no token here is only text.

        If the model is `shown` it, a reference becomes its picture.
        """
        parts: list[str] = []
        for is_text, run in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
            text = "".join(piece if isinstance(piece, str) else piece.text for piece in run)
            if is_text:
                parts += map(self._guard_part, split_pictures(text) if shown else [text])
            else:
                parts.append(text)
        return "".join(parts)

    def encode(self, guarded: str, after: str = "") -> list[int]:
        """Encode a guarded string as the tokenizer would, if it came after the guarded string `after`."""
        if _PICTURE in guarded:
            return self._encode_with_pictures(guarded, after)
        if not after:
            return self._encode(guarded, at_start=True)
        context = self._encode(after, at_start=False)
        whole = self._encode(after + guarded, at_start=False)
        if whole[: len(context)] == context:
            return whole[len(context) :]
        # One token would straddle the two, and the model has read the first already.
        return self._encode(guarded, at_start=False)

    def encode_text(self, text: str, at_start: bool = True) -> tuple[int, ...]:
        """Encode plain text. It gives no control token, whatever it spells."""
        if at_start:
            ids = self._text_encoder.encode(text, add_special_tokens=False).ids
        else:
            ids = self._text_encoder.encode(self._anchor + text, add_special_tokens=False).ids[1:]
        return tuple(token for id in ids for token in self._as_text(self._true_ids.get(id, id)))

    def decode(self, tokens: Sequence[int]) -> str:
        """Decode tokens from the middle of a conversation into a guarded string."""
        parts: list[str] = []
        for is_control, run in itertools.groupby(tokens, self._tokens.__contains__):
            if is_control:
                parts += (self._tokens[id].content for id in run)
            else:
                text = self._decode_after_token(list(run))
                parts.append(self._guard_text(text.removeprefix(" ") if self._adds_space else text))
        return "".join(parts)

    def _guard_part(self, part: str | Picture) -> str:
        if isinstance(part, str):
            return self._guard_text(part)
        if self._pictures is None:
            raise NoEncoder(
                "model: reads only text, and a message or a tool's result has a picture. "
                "For k3_mini from scratch, set vision.enabled=true"
            )
        return self._pictures.placeholder + _PICTURE + part.digest

    def _encode_with_pictures(self, guarded: str, after: str) -> list[int]:
        """Expand each placeholder as a processor does, and encode. The placeholders' ids become picture tokens."""
        form = not_none(self._pictures)
        pictures = [not_none(held_picture(digest)) for digest in _PICTURE_DIGEST.findall(guarded)]
        text, *following = _PICTURE_DIGEST.sub("", guarded).split(form.placeholder)
        if len(following) != len(pictures):
            raise TemplateError("model: its chat template does not write one placeholder for each picture")
        rows: list[PictureToken] = []
        for picture, text_after in zip(pictures, following, strict=True):
            expansion = form.expansion(picture)
            text += expansion + text_after
            rows += (PictureToken(picture, row) for row in range(expansion.count(form.placeholder)))
        remaining = iter(rows)
        placeholder = self.ids[form.placeholder]
        return [next(remaining) if token == placeholder else token for token in self.encode(text, after)]

    def _guard_text(self, text: str) -> str:
        text = text.replace(ESCAPE, _ESCAPED_ESCAPE)
        cuts = []
        position = 0
        while found := self.pattern.search(text, position):
            position = found.start() + 1
            cuts.append(position)
        # What follows this text could complete a spelling that it begins.
        tail = range(max(len(text) - self._longest, position), len(text))
        cuts += [start + 1 for start in tail if text[start:] in self._beginnings]
        return _GUARD.join(text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)]))

    def _encode(self, guarded: str, *, at_start: bool) -> list[int]:
        # Runs of text are at the even indices, with a control token between each two.
        parts = self.pattern.split(guarded)
        tokens: list[int] = []
        for index in range(0, len(parts), 2):
            text = unguard(parts[index])
            following = [self.ids[part] for part in parts[index + 1 : index + 2]]
            if index and self._tokens[tokens[-1]].rstrip:
                text = text.lstrip()
            if following and self._tokens[following[0]].lstrip:
                text = text.rstrip()
            encode = self._encode_short if len(text) < _LONG_CHARACTERS else self._encode_long
            tokens += encode(text, at_start and not index)
            tokens += following
        return tokens

    def _as_text(self, id: int) -> list[int]:
        """Spell out a control token that the tokenizer's own model made from text, as a Unigram model can."""
        if id not in self._tokens or id == self._unknown:
            return [id]
        model = self._backend.model
        return [token.id for character in self._tokens[id].content for token in model.tokenize(character)]

    def _decode_after_token(self, tokens: Sequence[int]) -> str:
        """Decode text with its leading space, which a decoder drops at the very start."""
        lead = list(itertools.islice(self._tokens, 1))
        lead_text = self._backend.decode(lead, skip_special_tokens=False)
        return str(self._backend.decode([*lead, *tokens], skip_special_tokens=False)[len(lead_text) :])


def unguard(guarded: str) -> str:
    """Return a guarded string as plain text."""
    return guarded.replace(_GUARD, "").replace(_ESCAPED_ESCAPE, ESCAPE)


def _is_control(token: AddedToken, template: str) -> bool:
    """Tell a boundary from an added word or run of spaces. Qwen's and DeepSeek's boundaries are not `special`."""
    text = token.content
    if len(text) < 2:
        return False
    if token.special or any(text == marker.text for marker in MARKERS):
        return True
    is_tag = text[0] in "<[\uff5c"
    return is_tag and (text in template or text[1] in "|\uff5c")


def _without(tokenizer: Tokenizer, ids: Mapping[int, AddedToken]) -> Tokenizer:
    """Return a copy of a tokenizer without some added tokens. The others may get new ids."""
    settings = json.loads(tokenizer.to_str())
    kept = [token for token in settings["added_tokens"] if token["id"] not in ids]
    settings |= {"added_tokens": [], "truncation": None, "padding": None}
    copy = Tokenizer.from_str(json.dumps(settings))
    options = ("single_word", "lstrip", "rstrip", "normalized")
    copy.add_tokens([AddedToken(token["content"], **{key: token[key] for key in options}) for token in kept])
    return copy
