"""The cache of a hybrid model: a latent for each node in the MLA layers, and KDA's states at a few of the nodes.

A state is kept where a sequence stands, where a turn ended, and where a prefix has been matched before.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ninefold.rl.inference.kv_cache import TreeCache
from ninefold.rl.models.hardware import PRECISIONS
from ninefold.rl.models.k3.configuration import KDA
from ninefold.rl.models.kernels.attention import attend
from ninefold.rl.models.kernels.branches import Branches
from ninefold.rl.models.kernels.convolution import convolve, tapped
from ninefold.rl.models.kernels.recurrence import recur
from ninefold.rl.models.policy import PolicySpec


def hybrid_capacity(spec: PolicySpec, megabytes: float) -> tuple[int, int]:
    """How many tokens' latents fit in one half of the memory, and how many states in the other."""
    config, size, half = spec.config, PRECISIONS[spec.precision].itemsize, megabytes * 2**19
    recurrent, inner = config.layer_types.count(KDA), config.linear_num_heads * config.linear_head_dim
    token = (config.num_hidden_layers - recurrent) * (config.kv_lora_rank + config.qk_rope_head_dim) * size
    state = recurrent * inner * (config.linear_head_dim * max(size, 4) + 3 * (config.linear_conv_kernel_dim - 1) * size)
    return int(half // max(token, 1)), int(half // max(state, 1))


class HybridCache(TreeCache):
    def __init__(self, spec: PolicySpec, nodes: int, states: int) -> None:
        config, dtype = spec.config, PRECISIONS[spec.precision]
        self._most_states, self._taps = states, config.linear_conv_kernel_dim
        heads, width, exact = config.linear_num_heads, config.linear_head_dim, torch.promote_types(dtype, torch.float32)
        self._states, self._tails = dict[int, Tensor](), dict[int, Tensor]()
        for layer in (layer for layer, kind in enumerate(config.layer_types) if kind == KDA):
            self._states[layer] = torch.empty(1 + states, heads, width, width, dtype=exact, device=spec.device)
            self._tails[layer] = torch.empty(
                1 + states, self._taps - 1, 3 * heads * width, dtype=dtype, device=spec.device
            )
            self._states[layer][0], self._tails[layer][0] = 0, 0
        super().__init__(spec, nodes)

    @staticmethod
    def _shapes(config: Any) -> dict[int, tuple[int, ...]]:
        latent = (1, 1, config.kv_lora_rank + config.qk_rope_head_dim)
        return {layer: latent for layer, kind in enumerate(config.layer_types) if kind != KDA}

    def clear(self) -> None:
        super().clear()
        self._slots: OrderedDict[int, int] = OrderedDict()
        """For each node that has a state, from the least recently used on."""
        self._spare_slots: list[int] = []
        self._passing: set[int] = set()
        """Nodes whose states are there only for the next step."""
        self._matches: dict[int, int] = {}
        """For each sequence that has to compute cached tokens again, how many were cached."""

    @property
    def full(self) -> bool:
        return len(self._tips) >= self._most_states

    def close(self, sequence: int) -> None:
        self._passing.discard(self._tips[sequence][0])
        self._matches.pop(sequence, None)
        super().close(sequence)

    def plan(self, tips: Sequence[int]) -> Tensor:
        places = {node: place for place, node in enumerate(self._pending)}
        parents, place = np.arange(len(places)) - 1, 0
        for sequence, first, count in self._new_runs:
            before = int(self._paths[sequence, first - 1]) if first else None
            if before is None:
                parents[place] = -1
            else:
                # A later run may compute this node again, as its last token. Its kept state serves until then.
                parents[place] = places[before] if places.get(before, place) < place else ~self._slots[before]
            place += count
        marked = [int(self._paths[sequence, length - 1]) for sequence, length in self._matches.items()]
        wanted = list(dict.fromkeys([*tips, *marked]))[: self._most_states]
        # Each layer reads its states before it writes any, so this step can reuse the slots that it starts from.
        for node in self._passing:
            self._drop(node)
        self._passing, self._matches = set(tips).difference(marked, self._slots), {}
        for node in wanted:
            self._drop(node)
        self._written = torch.tensor([self._slot_for(node) for node in wanted], device=self._device)
        self._branches = Branches(parents, self._taps, self._device, np.array([places[node] for node in wanted]))
        self._last_taps = self._branches.taps[self._branches.wanted, :-1]
        return super().plan(tips)

    def convolve(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        tails = self._tails[layer]
        out = convolve(x, weight, self._branches.taps, tails.flatten(0, 1))
        tails.index_copy_(0, self._written, tapped(x, self._last_taps, tails.flatten(0, 1)))
        return out

    def recur(self, layer: int, qkv: Tensor, g: Tensor, beta: Tensor, bounded: bool) -> Tensor:
        out, states = recur(qkv, g, beta, self._branches, self._states[layer], bounded)
        self._states[layer].index_copy_(0, self._written, states)
        return out

    def attend_latent(
        self, layer: int, query: Tensor, latent: Tensor, shared: Tensor, expand: Tensor, scale: float
    ) -> Tensor:
        """Queries are taken into the latent's space and results out of it, so no key or value is ever built."""
        (cached,), own = self._store[layer], query.shape[-1] - shared.shape[-1]
        cached.index_copy_(0, self._nodes, torch.cat([latent, shared], 1)[: len(self._nodes), None])
        query = torch.cat([(query[..., :own].transpose(0, 1) @ expand[:, :own]).transpose(0, 1), query[..., own:]], 2)
        mixed = attend(query, cached, cached, self._runs, scale)[..., : latent.shape[1]]
        return (mixed.transpose(0, 1) @ expand[:, own:].mT).transpose(0, 1)

    def note_scores(self, layer: int, biased: Tensor, count: int) -> None:
        """The routers' biases are frozen in generation."""

    def _usable(self, sequence: int, path: list[int]) -> int:
        length = len(path)
        while length and path[length - 1] not in self._slots and path[length - 1] not in self._pending:
            length -= 1
        if length and path[length - 1] in self._slots:
            self._slots.move_to_end(path[length - 1])
        if length < len(path):
            self._matches[sequence] = len(path)
        return length

    def _allocate(self) -> int:
        self._drop(node := super()._allocate())
        return node

    def _slot_for(self, node: int) -> int:
        if len(self._slots) == self._most_states:
            self._drop(next(iter(self._slots)))
        self._slots[node] = self._spare_slots.pop() if self._spare_slots else len(self._slots) + 1
        return self._slots[node]

    def _drop(self, node: int) -> None:
        if node in self._slots:
            self._spare_slots.append(self._slots.pop(node))
