"""Getting an engine's inputs to a GPU without waiting for it, and giving its memory back."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ninefold.rl.models.hardware import next_power_of_two, return_freed_memory
from ninefold.rl.models.kernels.attention import spanned

_SMALLEST_PATH_TABLE = (64, 4096)
"""Sequences and positions. CUDA graphs are captured again whenever the table grows."""


def upload(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """Return an array as a tensor on a device. The host does not wait for the copy."""
    return _pinned(array, device).to(device, non_blocking=True)


def return_unused_memory(device: torch.device) -> None:
    """Hand the memory of dropped tensors back, so that other processes can have it."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "cpu":
        return_freed_memory()


class InputBuffers:
    """Sends a forward pass's integer arrays to the device in one copy."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[tuple[tuple[int, ...], ...], Tensor] = {}

    def send(self, arrays: Sequence[NDArray[np.int64]], *, static: bool) -> list[Tensor]:
        """Return the arrays as tensors. With `static`, arrays of the same shapes always get the same memory."""
        joined = np.concatenate(arrays, axis=None)
        if static:
            shapes = tuple(array.shape for array in arrays)
            if shapes not in self._buffers:
                self._buffers[shapes] = torch.empty(len(joined), dtype=torch.int64, device=self._device)
            sent = self._buffers[shapes].copy_(_pinned(joined, self._device), non_blocking=True)
        else:
            sent = upload(joined, self._device)
        parts = sent.split([array.size for array in arrays])
        return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


class PathTable:
    """A copy on the device of the cache's paths, which is sent only the entries that have changed."""

    def __init__(self, device: torch.device) -> None:
        self.nodes = torch.empty(0, 0, dtype=torch.int32, device=device)
        """[sequences, positions]: the node at each position."""

    def update(self, paths: NDArray[np.int64], spans: Mapping[int, tuple[int, int]]) -> None:
        """Copy some of `paths`. `spans` has, by sequence, the first position to copy and the one after the last."""
        sequences = np.array(list(spans))
        starts, ends = np.array(list(spans.values())).T
        self._grow(int(sequences.max()) + 1, int(ends.max()))
        rows = sequences.repeat(ends - starts)
        columns = spanned(starts, ends - starts)
        entries = np.stack([rows * self.nodes.shape[1] + columns, paths[rows, columns]])
        places, nodes = upload(entries, self.nodes.device)
        self.nodes.view(-1).index_copy_(0, places, nodes.int())

    def _grow(self, sequences: int, positions: int) -> None:
        old = self.nodes
        if sequences <= old.shape[0] and positions <= old.shape[1]:
            return
        needed = map(max, (sequences, positions), old.shape, _SMALLEST_PATH_TABLE)
        self.nodes = old.new_zeros([next_power_of_two(size) for size in needed])
        self.nodes[: old.shape[0], : old.shape[1]].copy_(old)


def _pinned(array: NDArray[np.generic], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    # PyTorch does not reuse a pinned block until the copies from it have run.
    return tensor.pin_memory() if device.type == "cuda" else tensor
