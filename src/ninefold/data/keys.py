"""Telling when two texts state the same task."""

import unicodedata


def text_key(text: str) -> str:
    """Return a text without differences of case, spacing or Unicode form, to tell duplicate tasks by."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())
