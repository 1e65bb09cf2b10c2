"""Telling when two texts state the same task."""

import unicodedata


def key_of(text: str) -> str:
    """The key of a task that is all in its words."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())
