"""Keeping a few teachers in memory beside the student."""

from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

Model = TypeVar("Model")


class TeacherCache(Generic[Model]):
    """The most recently used teachers, by their folders."""

    def __init__(self, capacity: int, load: Callable[[Path, Model | None], Model]) -> None:
        """`load` is given a folder, and the evicted teacher if there is one, whose memory it may use again."""
        self._capacity = capacity
        self._load = load
        self._loaded: OrderedDict[Path, Model] = OrderedDict()

    def __getitem__(self, folder: Path) -> Model:
        """Return a teacher. It is valid until another is asked for."""
        if folder not in self._loaded:
            is_full = len(self._loaded) == self._capacity
            evicted = self._loaded.popitem(last=False)[1] if is_full else None
            self._loaded[folder] = self._load(folder, evicted)
        self._loaded.move_to_end(folder)
        return self._loaded[folder]
