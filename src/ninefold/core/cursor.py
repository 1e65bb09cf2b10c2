"""A position in a seeded stream, which a checkpoint can store."""

from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Cursor(Generic[T]):
    """A place in a seeded stream. Drawing again up to it restores the stream's random state too."""

    def __init__(self, items: Iterator[T]) -> None:
        self._items, self.position = items, 0

    def __iter__(self) -> "Cursor[T]":
        return self

    def __next__(self) -> T:
        item = next(self._items)
        self.position += 1
        return item

    def seek(self, position: int) -> None:
        while self.position < position:
            next(self)
