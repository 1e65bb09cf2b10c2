"""A model's weights in one flat buffer, so that publishing, zeroing or clipping them all is one operation."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

_ALIGNMENT = 32


class FlatLayout:
    """Where each weight lies in a flat buffer.

    Weights that `block_of` gives one name form a block: they lie side by side, and can be used as a single matrix.
    """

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
        """Return a view of each block."""
        views = {}
        for block, members in self._members.items():
            first, *others = members.values()
            shape = (-1, *first[1:]) if others else first
            views[block] = flat[self._spans[block]].view(shape)
        return views

    def named(self, flat: Tensor) -> dict[str, Tensor]:
        """Return a view of each weight, under the name that transformers uses."""
        views: dict[str, Tensor] = {}
        for block, span in self._spans.items():
            views |= self.members(block, flat[span])
        return views

    def names(self, block: str) -> list[str]:
        """Return the names of a block's weights, in order."""
        return list(self._members[block])

    def members(self, block: str, whole: Tensor) -> dict[str, Tensor]:
        """Split one block's tensor into its weights."""
        shapes = self._members[block]
        parts = whole.reshape(-1).split([shape.numel() for shape in shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}

    def joined(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the blocks that these weights make up. A block of several is a new tensor."""
        blocks = {}
        for block, names in self._members.items():
            parts = [weights[name] for name in names if name in weights]
            if parts:
                blocks[block] = torch.cat(parts) if len(parts) > 1 else parts[0]
        return blocks
