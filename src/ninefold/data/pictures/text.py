"""Pictures in text. A *reference*, `<picture:DIGEST>`, marks where one is shown.

So whatever joins or templates messages carries their pictures along, and a task's key has their hashes. A model never
reads a reference, and one to a picture that the process does not hold is only text.
"""

import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any, Self

from ninefold.data.pictures.picture import DIGEST_LENGTH, Picture, held_picture

IMAGE_MARK = "<image>"
"""How users' files and code write a picture's place."""
IN_WORDS = "[picture]"
"""What a reader of text alone is shown in a picture's place."""
_START = "<picture:"
REFERENCE = re.compile(rf"{_START}([0-9a-f]{{{DIGEST_LENGTH}}})>")


class Illustrated(str):
    """Text that holds the pictures that it refers to, and takes them along to another process."""

    pictures: tuple[Picture, ...]
    fallback: str | None
    """What a model that reads no pictures may be shown instead. With None, it may not."""

    def __new__(cls, text: str, pictures: Iterable[Picture], fallback: str | None = None) -> Self:
        self = super().__new__(cls, text)
        self.pictures = tuple(pictures)
        self.fallback = fallback
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Illustrated, (str(self), self.pictures, self.fallback)


def illustrated(parts: Iterable[str | Picture], separator: str = "") -> str:
    """Write text and pictures as one text. `separator` goes only between two texts."""
    text = ""
    pictures = []
    after_text = False
    for part in parts:
        if isinstance(part, Picture):
            pictures.append(part)
            text += repr(part)
        else:
            text += separator + part if after_text else part
        after_text = isinstance(part, str)
    return Illustrated(text, pictures) if pictures else text


def split_pictures(text: str) -> list[str | Picture]:
    """Split text at its pictures. They are at the odd indices."""
    if _START not in text:
        return [text]
    parts: list[str | Picture] = []
    start = 0
    for match in REFERENCE.finditer(text):
        picture = held_picture(match[1])
        if picture:
            parts += [text[start : match.start()], picture]
            start = match.end()
    return [*parts, text[start:]]


def pictures_in(text: str) -> list[Picture]:
    """Return the pictures that a text shows, in order."""
    return [part for part in split_pictures(text) if isinstance(part, Picture)] if _START in text else []


def holding(text: str) -> str:
    """Return the text as an `Illustrated`, if it shows any picture. Call it while something else holds them."""
    pictures = pictures_in(text)
    return Illustrated(text, pictures) if pictures else text


def without_pictures(text: str, stand_in: str = IN_WORDS) -> str:
    """Return the text with `stand_in` in each picture's place."""
    return "".join(part if isinstance(part, str) else stand_in for part in split_pictures(text))


def rewritten(text: str, rewrite: Callable[[str], str]) -> str:
    """Pass text through a user's function, which sees a mark for each picture. Those that it leaves are shown."""
    pictures = pictures_in(text)
    if not pictures:
        return rewrite(text)
    first, *rest = re.split(IMAGE_MARK, rewrite(without_pictures(text, IMAGE_MARK)), maxsplit=len(pictures), flags=re.I)
    return illustrated([first, *itertools.chain(*zip(pictures, rest, strict=False))])


def only_text(text: str) -> str:
    """Return a stranger's text so that it shows no picture, even if it spells a reference to one."""
    return REFERENCE.sub(rf"{_START} \1>", text) if _START in text else text
