"""The cache of a hybrid model: a latent for each node in the MLA layers, and KDA's states at a few of the nodes.

A state is kept where a sequence stands, where a turn or a chunk of prefill ended, and where a prefix has been
matched before.
"""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ninefold.rl.inference.device_memory import upload
from ninefold.rl.inference.kv_cache import ForwardPlan, PassShape, TreeCache
from ninefold.rl.models.families.layouts import RecurrentLayers
from ninefold.rl.models.families.registry import attention_layout
from ninefold.rl.models.hardware import padded_size
from ninefold.rl.models.k3.delta_rule import delta_rule
from ninefold.rl.models.kernels.branches import Branches
from ninefold.rl.models.kernels.convolution import convolve, gather_taps
from ninefold.rl.models.kernels.delta_gates import DeltaGates
from ninefold.rl.models.kernels.recurrence import recur
from ninefold.rl.models.policy import PolicySpec


def state_bytes(layers: RecurrentLayers, dtype: torch.dtype) -> int:
    """Return the size of one state: each layer's matrix, in at least fp32, and its convolution's last inputs."""
    channels = layers.heads * layers.head_dim
    matrix = channels * layers.head_dim * max(dtype.itemsize, 4)
    tail = 3 * channels * (layers.conv_kernel - 1) * dtype.itemsize
    return len(layers.indices) * (matrix + tail)


class HybridCache(TreeCache):
    """A prefix cache that is a `HybridTree`. A sequence can start only from a node that has a state."""

    def __init__(self, spec: PolicySpec, nodes: int, states: int) -> None:
        layers = attention_layout(spec.config).recurrent_layers()
        assert layers
        self._layers = layers
        self._max_states = states
        super().__init__(spec, nodes)

    def release(self) -> None:
        super().release()
        self._states: dict[int, Tensor] = {}
        self._tails: dict[int, Tensor] = {}
        """The last inputs of each layer's convolution, slot by slot as `_states`."""
        self._branches: Branches | None = None
        """None in a static pass, where each node goes on from the state in its `_read_slots`."""
        self._taps = self._last_taps = self._read_slots = self._written_slots = torch.empty(0)

    def clear(self) -> None:
        super().clear()
        self._slots: OrderedDict[int, int] = OrderedDict()
        """The slot of each node that has a state, from the least recently used on."""
        self._free_slots: list[int] = []
        self._temporary: set[int] = set()
        """Nodes whose states are there only for the next step."""
        self._matched_lengths: dict[int, int] = {}
        """For each sequence that has to compute cached tokens again, how many were cached."""

    @property
    def full(self) -> bool:
        return len(self._tips) >= self._max_states

    def close(self, sequence: int) -> None:
        self._temporary.discard(self._tips[sequence][0])
        self._matched_lengths.pop(sequence, None)
        super().close(sequence)

    def plan(self, tips: Sequence[int]) -> ForwardPlan:
        indices = {node: index for index, node in enumerate(self._pending)}
        parents = self._parents(indices)
        saved = self._assign_slots(tips)
        conv_kernel = self._layers.conv_kernel
        shape = self._shape()
        if shape.static:
            padding = (0, shape.rows - len(parents))
            # Padding starts from the empty slot, and writes to a spare one.
            parents = np.pad(parents, padding, constant_values=-1)
            written = np.pad([self._slots[node] for node in indices], padding, constant_values=self._max_states + 1)
            taps = Branches(parents, conv_kernel, torch.device("cpu")).taps.numpy()
            self._taps, self._read_slots, self._written_slots = self._inputs.send(
                [taps, ~parents, written], static=True
            )
            self._last_taps = self._taps[:, :-1]
            self._branches = None
        else:
            wanted = np.array([indices[node] for node in saved])
            written = np.array([self._slots[node] for node in saved])
            self._branches = Branches(parents, conv_kernel, self._device, wanted)
            self._taps = self._branches.taps
            self._last_taps = self._taps[upload(wanted, self._device), :-1]
            self._written_slots = upload(written, self._device)
        return super().plan(tips)

    def _assign_slots(self, tips: Sequence[int]) -> list[int]:
        """Give a slot to each pending node whose state the next pass is to save, and return those nodes."""
        standing = [node for node, _ in self._tips.values()]
        # In a step of several passes, some sequences sit this one out.
        resting = [node for node in dict.fromkeys(standing) if node in self._slots and node not in self._pending]
        matched = []
        for sequence, length in list(self._matched_lengths.items()):
            if length <= self._tips[sequence][1]:
                matched.append(int(self._paths[sequence, length - 1]))
                del self._matched_lengths[sequence]
        candidates = [node for node in dict.fromkeys([*standing, *matched]) if node in self._pending]
        saved = candidates[: self._max_states - len(resting)]

        # Each layer reads its states before it writes any, so this pass can reuse the slots that it starts from.
        for node in self._temporary.difference(resting):
            self._drop_state(node)
        self._temporary = self._temporary.intersection(resting) | set(tips).difference(matched, self._slots)
        for node in resting:
            self._slots.move_to_end(node)
        for node in saved:
            self._drop_state(node)
        for node in saved:
            self._allocate_slot(node)
        return saved

    def _parents(self, indices: dict[int, int]) -> np.ndarray:
        """Return the parent of each pending node, as `Branches` takes them."""
        parents = np.arange(len(indices)) - 1
        index = 0
        for sequence, first, count in self._new_runs:
            if first == 0:
                parents[index] = -1
            else:
                parent = int(self._paths[sequence, first - 1])
                # A later run may compute this node again, as its last token. Its saved state serves until then.
                computed_earlier = indices.get(parent, index) < index
                parents[index] = indices[parent] if computed_earlier else ~self._slots[parent]
            index += count
        return parents

    def convolve(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        tails = self._tails[layer]
        out = convolve(x, weight, self._taps, tails.flatten(0, 1))
        tails.index_copy_(0, self._written_slots, gather_taps(x, self._last_taps, tails.flatten(0, 1)))
        return out

    def recur(self, layer: int, qkv: Tensor, gates: DeltaGates) -> Tensor:
        if self._branches is None:
            before = self._states[layer].index_select(0, self._read_slots)
            query, key, value = qkv[:, None].unbind(2)
            out, states = delta_rule(query, key, value, gates.log_decay()[:, None], gates.beta()[:, None], before)
            out = out[:, 0]
        else:
            out, states = recur(qkv, gates, self._branches, self._states[layer], prefill=True)
        self._states[layer].index_copy_(0, self._written_slots, states)
        return out

    def attend_latent(
        self, layer: int, query: Tensor, latent: Tensor, shared_key: Tensor, expand: Tensor, scale: float
    ) -> Tensor:
        """Attend in the latent's space, so that no key or value is ever built."""
        (cached,) = self._store[layer]
        key_size = query.shape[-1] - shared_key.shape[-1]
        cached.index_copy_(0, self._nodes, torch.cat([latent, shared_key], 1)[:, None])
        latent_query = (query[..., :key_size].transpose(0, 1) @ expand[:, :key_size]).transpose(0, 1)
        query = torch.cat([latent_query, query[..., key_size:]], 2)
        rank = latent.shape[1]
        # The GPU's kernel takes narrower values, which spares it the shared key.
        values = cached[..., :rank] if self._gpu_path else cached
        mixed = self._attend_stored(query, cached, values, scale, None)[..., :rank]
        return (mixed.transpose(0, 1) @ expand[:, key_size:].mT).transpose(0, 1)

    def record_router_scores(self, layer: int, biased_scores: Tensor, top_k: int) -> None:
        """Do nothing: the routers' biases are frozen in generation."""

    def _take_memory(self) -> None:
        layers = self._layers
        slots = self._max_states + 2
        state_shape = (slots, layers.heads, layers.head_dim, layers.head_dim)
        tail_shape = (slots, layers.conv_kernel - 1, 3 * layers.heads * layers.head_dim)
        state_dtype = torch.promote_types(self._dtype, torch.float32)
        for layer in layers.indices:
            self._states[layer] = torch.empty(state_shape, dtype=state_dtype, device=self._device)
            self._tails[layer] = torch.empty(tail_shape, dtype=self._dtype, device=self._device)
            # Slot 0 stays empty, for new sequences.
            self._states[layer][0].zero_()
            self._tails[layer][0].zero_()
        super()._take_memory()

    def _shape(self) -> PassShape:
        """A pass is static only if each of its nodes starts from a saved state, and not from another of its nodes."""
        shape = super()._shape()
        parents = (self._paths[sequence, first - 1] for sequence, first, _ in self._new_runs if first)
        if not shape.static or (shape.longest_tile == 1 and self._pending.keys().isdisjoint(parents)):
            return shape
        return shape._replace(rows=padded_size(len(self._pending)), static=False)

    def _usable_length(self, sequence: int, path: list[int]) -> int:
        length = len(path)
        while length and path[length - 1] not in self._slots and path[length - 1] not in self._pending:
            length -= 1
        if length and path[length - 1] in self._slots:
            self._slots.move_to_end(path[length - 1])
        if length < len(path):
            self._matched_lengths[sequence] = len(path)
        return length

    def _allocate(self) -> int:
        node = super()._allocate()
        self._drop_state(node)
        return node

    def _allocate_slot(self, node: int) -> None:
        if len(self._slots) == self._max_states:
            self._drop_state(next(iter(self._slots)))
        self._slots[node] = self._free_slots.pop() if self._free_slots else len(self._slots) + 1

    def _drop_state(self, node: int) -> None:
        if node in self._slots:
            self._free_slots.append(self._slots.pop(node))
