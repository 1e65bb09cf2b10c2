"""Telling when two texts state the same task."""

import unicodedata

from ninefold.data.pictures.text import pictures_in, without_pictures


def text_key(text: str) -> str:
    """Return a text without differences of case, spacing or Unicode form, to tell duplicate tasks by.

    Its pictures count, but not where in it they are, since layouts differ in that.
    """
    pictures = pictures_in(text)
    if pictures:
        text = " ".join([*map(repr, pictures), without_pictures(text, " ")])
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())
