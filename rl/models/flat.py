"""A model's weights laid end to end, so that publishing, zeroing or clipping them all is one operation."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

_ALIGNMENT = 32


class Layout:
    """Weights that `block_of` gives one name lie side by side, so they can be used as a single matrix."""

    def __init__(self, shapes: Mapping[str, torch.Size], block_of: Callable[[str], str]) -> None:
        self._members: dict[str, dict[str, torch.Size]] = {}
        for name, shape in shapes.items():
            self._members.setdefault(block_of(name), {})[name] = shape
        self._spans: dict[str, slice] = {}
        self.size = 0
        for block, members in self._members.items():
            count = sum(shape.numel() for shape in members.values())
            self._spans[block] = slice(self.size, self.size + count)
            self.size += -(-count // _ALIGNMENT) * _ALIGNMENT

    def blocks(self, flat: Tensor) -> dict[str, Tensor]:
        views = {}
        for block, members in self._members.items():
            first, *others = members.values()
            views[block] = flat[self._spans[block]].view((-1, *first[1:]) if others else first)
        return views

    def named(self, flat: Tensor) -> dict[str, Tensor]:
        """Views under the names that transformers uses."""
        return {n: view for block, span in self._spans.items() for n, view in self.members(block, flat[span]).items()}

    def members(self, block: str, whole: Tensor) -> dict[str, Tensor]:
        shapes = self._members[block]
        parts = whole.reshape(-1).split([shape.numel() for shape in shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}

    def joined(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The blocks that these weights make up, as new tensors."""
        present = {block: names for block, names in self._members.items() if next(iter(names)) in weights}
        return {block: torch.cat([weights[name] for name in names]) for block, names in present.items()}
