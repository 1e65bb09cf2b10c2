"""Stop strings. They are looked for in a reply's text, and not in its thinking or its calls."""

from collections.abc import Sequence
from dataclasses import replace

from ninefold.harnesses.messages import Message


def cut_at_stop(message: Message, stops: Sequence[str]) -> tuple[Message, str | None]:
    """Return a reply up to its first stop string, and that string. With none, return it whole, and None."""
    found = [(message.text.index(stop), stop) for stop in stops if stop in message.text]
    if not found:
        return message, None
    position, stop = min(found)
    return replace(message, text=message.text[:position], calls=()), stop


def without_begun_stop(message: Message, stops: Sequence[str]) -> Message:
    """Drop from the end of an unfinished reply what may yet become a stop string."""
    text = message.text
    begun = [length for stop in stops for length in range(1, len(stop)) if text.endswith(stop[:length])]
    return replace(message, text=text[: len(text) - max(begun, default=0)])
