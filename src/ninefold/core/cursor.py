"""Streams of training data that repeat, and that a checkpoint can return to."""

import itertools
import random
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")


def epochs(items: Sequence[T], rng: random.Random) -> Iterator[T]:
    """Yield the items for ever, shuffled anew for each epoch."""
    while items:
        yield from rng.sample(items, len(items))


class Cursor(Generic[T]):
    """An iterator that counts its position in a seeded stream."""

    def __init__(self, items: Iterator[T]) -> None:
        self._items = items
        self._ahead: deque[T] = deque()
        self.position = 0

    def __iter__(self) -> "Cursor[T]":
        return self

    def __next__(self) -> T:
        item = self._ahead.popleft() if self._ahead else next(self._items)
        self.position += 1
        return item

    def peek(self, count: int) -> list[T]:
        """Return the next items, without moving on."""
        self._ahead += itertools.islice(self._items, max(0, count - len(self._ahead)))
        return list(itertools.islice(self._ahead, count))

    def seek(self, position: int) -> None:
        """Skip forward. Drawing the same items again restores the stream's random state too."""
        while self.position < position:
            next(self)
