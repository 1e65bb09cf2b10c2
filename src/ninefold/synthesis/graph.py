"""Concepts, with edges from the coarse to the fine."""

from collections.abc import Callable, Sequence
from typing import Any

from ninefold.core import formats
from ninefold.envs.general.corpus import words


class Graph:
    def __init__(self) -> None:
        self.parents: dict[str, list[str]] = {}
        self._by_form: dict[tuple[str, ...], str] = {}

    def add(self, name: str, parent: str | None = None) -> bool:
        """Whether the concept is new. An equal one is reused, and an edge that would close a cycle is left out."""
        node = self._by_form.setdefault(_form(name), name)
        new = node not in self.parents
        parents = self.parents.setdefault(node, [])
        if parent is not None and parent not in parents and node not in self.lineage(parent):
            parents.append(parent)
        return new

    def lineage(self, node: str) -> list[str]:
        """The node and its ancestors, nearest first."""
        found = [node]
        for known in found:
            found += [parent for parent in self.parents[known] if parent not in found]
        return found

    def to_dict(self) -> dict[str, Any]:
        return {"format": formats.CONCEPT_GRAPH.version, "parents": self.parents}


def grow(roots: Sequence[str], finer: Callable[[list[list[str]]], list[list[str]]], depth: int, most: int) -> Graph:
    """Level by level. `finer` gives the concepts under each lineage, and none for one that is atomic."""
    graph = Graph()
    frontier = [root for root in roots[:most] if graph.add(root)]
    for _ in range(depth):
        # No more are asked about than could still be added.
        asked, frontier = frontier[: max(0, most - len(graph.parents))], []
        for parent, children in zip(asked, finer(list(map(graph.lineage, asked))), strict=True):
            frontier += [child for child in children if len(graph.parents) < most and graph.add(child, parent)]
    return graph


def _form(name: str) -> tuple[str, ...]:
    """Case, articles and a plural s make no new concept."""
    return tuple(word.removesuffix("s") for word in words(name) if word not in ("a", "an", "the"))
