"""The graph of a corpus's concepts, from which tasks' topics are sampled."""

from collections.abc import Callable, Sequence
from typing import Any

from ninefold.core import formats
from ninefold.envs.general.corpus import split_words


class ConceptGraph:
    """A directed acyclic graph of concepts, in which a parent is broader than its child."""

    def __init__(self) -> None:
        self.parents: dict[str, list[str]] = {}
        self._nodes_by_key: dict[tuple[str, ...], str] = {}

    def add(self, name: str, parent: str | None = None) -> bool:
        """Add a concept, and return whether it is new.

        An equal concept is reused, and an edge that would close a cycle is left out.
        """
        node = self._nodes_by_key.setdefault(_concept_key(name), name)
        is_new = node not in self.parents
        parents = self.parents.setdefault(node, [])
        if parent is not None and parent not in parents and node not in self.lineage(parent):
            parents.append(parent)
        return is_new

    def lineage(self, node: str) -> list[str]:
        """Return the node and its ancestors, nearest first."""
        found = [node]
        for known in found:  # The list grows, which makes this a breadth-first search.
            found += [parent for parent in self.parents[known] if parent not in found]
        return found

    def to_dict(self) -> dict[str, Any]:
        return formats.CONCEPT_GRAPH.stamped({"parents": self.parents})


def grow_graph(
    roots: Sequence[str], find_children: Callable[[list[list[str]]], list[list[str]]], depth: int, max_concepts: int
) -> ConceptGraph:
    """Build a graph from its roots, level by level.

    `find_children` is given a level's lineages, and returns the concepts under each: none for one that is atomic.
    """
    graph = ConceptGraph()
    frontier = []
    for root in roots[:max_concepts]:
        if graph.add(root):
            frontier.append(root)
    for _ in range(depth):
        # No more are asked about than could still be added.
        room = max(0, max_concepts - len(graph.parents))
        parents = frontier[:room]
        children_by_parent = find_children([graph.lineage(parent) for parent in parents])
        frontier = []
        for parent, children in zip(parents, children_by_parent, strict=True):
            for child in children:
                if len(graph.parents) < max_concepts and graph.add(child, parent):
                    frontier.append(child)
    return graph


def _concept_key(name: str) -> tuple[str, ...]:
    """Return what equal concepts share. Case, articles and a plural s make no new concept."""
    return tuple(word.removesuffix("s") for word in split_words(name) if word not in ("a", "an", "the"))
