"""The tokens at which a model reads a picture.

A model's own format gives them all one id, so two pictures of one size would share a prefix in a token tree. Here each
has a negative id of its own, from its picture's hash, and holds that picture. So whatever copies, compares or sends
tokens does the same for their pictures, and no sampled token can be taken for one.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from ninefold.data.pictures.picture import Picture

_HASH_DIGITS = 15
"""With the row added, an id still fits in 64 bits."""


class PictureFormat(Protocol):
    """How a model's prompts write a picture."""

    @property
    def placeholder(self) -> str:
        """The control token whose embeddings the encoder replaces. A chat template writes it once for a picture."""

    @property
    def can_sanitize(self) -> bool:
        """Whether the model's processor works with transformers' `sanitize_control_tokens`."""

    def expansion(self, picture: Picture) -> str:
        """Return what that one placeholder becomes: the picture's framing, with a placeholder for each of its rows."""

    def save_processor(self, folder: Path, tokenizer: Any) -> None:
        """Write the files from which transformers loads the model's processor."""


class PictureToken(int):
    """A token whose embedding is one row of what the encoder makes of a picture."""

    picture: Picture
    row: int

    def __new__(cls, picture: Picture, row: int) -> Self:
        self = super().__new__(cls, -1 - int(picture.digest[:_HASH_DIGITS], 16) - row)
        self.picture = picture
        self.row = row
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return PictureToken, (self.picture, self.row)


class PictureSpan(NamedTuple):
    """Some neighbouring tokens of one picture. A picture in tiles has a span for each."""

    picture: Picture
    start: int
    rows: range


def has_pictures(tokens: Sequence[int]) -> bool:
    """Tell whether any token is a picture's."""
    return min(tokens, default=0) < 0


def picture_spans(tokens: Sequence[int]) -> Iterator[PictureSpan]:
    """Yield the spans of the pictures among some tokens, in order."""
    position = 0 if has_pictures(tokens) else len(tokens)
    while position < len(tokens):
        start = position
        first = tokens[start]
        position += 1
        if isinstance(first, PictureToken):
            # Ids fall by one with each row.
            while position < len(tokens) and tokens[position] == tokens[position - 1] - 1:
                position += 1
            yield PictureSpan(first.picture, start, range(first.row, first.row + position - start))


def shown_pictures(tokens: Sequence[int]) -> list[Picture]:
    """Return the pictures among some tokens, once for each time that one is shown."""
    return [span.picture for span in picture_spans(tokens) if not span.rows.start]
