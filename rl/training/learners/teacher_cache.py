"""Keeping a few teachers in memory beside the student."""

from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

Model = TypeVar("Model")


class TeacherCache(Generic[Model]):
    """The most recently used teachers, by their folders."""

    def __init__(self, capacity: int, load: Callable[[Path], Model], reload: Callable[[Model, Path], bool]) -> None:
        """`reload` puts a teacher in an evicted one's memory, and says whether it could."""
        self._capacity = capacity
        self._load = load
        self._reload = reload
        self._loaded: OrderedDict[Path, Model] = OrderedDict()

    def __getitem__(self, folder: Path) -> Model:
        """Return a teacher. It is valid until another is asked for."""
        if folder not in self._loaded and len(self._loaded) == self._capacity:
            self._evict_for(folder)
        if folder not in self._loaded:
            self._loaded[folder] = self._load(folder)
        self._loaded.move_to_end(folder)
        return self._loaded[folder]

    def _evict_for(self, folder: Path) -> None:
        _, evicted = self._loaded.popitem(last=False)
        if self._reload(evicted, folder):
            self._loaded[folder] = evicted
