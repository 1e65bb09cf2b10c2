"""One rank's part of a model under FSDP2: some rows of every weight, gathered a layer at a time."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from ninefold.rl.models.forward.decoder import Decoder, Layer, layer_weights
from ninefold.rl.models.lora import Adapted
from ninefold.rl.models.policy import Policy, PolicySpec, Weights
from ninefold.rl.models.storage.sharding import own_rows, row_range
from ninefold.rl.training.optim.optimizers import Sharding

T = TypeVar("T")
_OUTSIDE_LAYERS = -1


class FsdpModel:
    """A model whose master weights are sharded by rows. All ranks must call its methods together."""

    def __init__(self, spec: PolicySpec, weights: Weights, mesh: DeviceMesh) -> None:
        """`weights` is what `ModelStore.load` gives for this mesh."""
        self.policy = Policy(spec, weightless=True)
        self.has_adapter = isinstance(weights, Adapted)
        self._mesh = mesh

        shapes = {name: weight.shape for name, weight in self.policy.parameters.items()}
        adapter = None
        if isinstance(weights, Adapted):
            shapes |= {name: factor.shape for name, factor in weights.factors.items()}
            adapter = replace(weights, base={}, factors={})
        self._root, *layers = (_Unit(self.policy, unit, adapter) for unit in _by_layer(shapes))
        self._root.layers = nn.ModuleList(layers)
        for unit in (*layers, self._root):
            fully_shard(unit, mesh=mesh)
        self._root.to_empty(device=self.policy.device)
        self._units = [self._root, *layers]
        self.shards: dict[str, Any] = {name: shard for unit in self._units for name, shard in unit.named().items()}
        self.load(weights)

        def call_layer(index: int, layer: Layer, hidden: Tensor) -> Any:
            return layers[index](lambda working, hidden: layer(layer_weights(working)[index], hidden), hidden)

        assert isinstance(self.policy.network, Decoder)
        self.policy.network.call_layer = call_layer

    @property
    def trained_shards(self) -> dict[str, Any]:
        """Every weight, or with LoRA the adapter's factors."""
        return {name: shard for name, shard in self.shards.items() if shard.requires_grad}

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        """Replace the weights with others, which have an adapter if these do."""
        if isinstance(weights, Adapted):
            self.load_adapter(weights.factors)
            weights = weights.base
        for name in self.policy.parameters:
            self.shards[name].to_local().copy_(weights[name])

    @torch.no_grad()
    def load_adapter(self, factors: Weights) -> None:
        """Replace the adapter with another, which is given whole."""
        for name, shard in self.trained_shards.items():
            shard.to_local().copy_(own_rows(factors[name], self._mesh))

    def call(self, compute: Callable[[], T]) -> T:
        """Run `compute`, which may make one forward pass with `policy`."""

        def with_weights(working: dict[str, Tensor]) -> T:
            self.policy.network.bind(working)
            return compute()

        result: T = self._root(with_weights)
        if not torch.is_grad_enabled():
            # FSDP keeps the root gathered for a backward pass, and it would be stale after the next update.
            self._root.reshard()  # type: ignore[operator]
        return result

    def zero_grad(self) -> None:
        self._root.zero_grad()

    @torch.no_grad()
    def gather_working_copy(self) -> Tensor | None:
        """Return the merged and quantised weights as a policy's `flat`, on the first rank's CPU. Others get None."""
        layout = self.policy.layout
        flat = torch.zeros(layout.size, dtype=self.policy.dtype) if self._mesh.get_local_rank() == 0 else None
        blocks = {} if flat is None else layout.blocks(flat)
        for unit in self._units:
            masters = {name: self.shards[name].full_tensor() for name in unit.names}
            if flat is not None:
                for block, working in unit.working_copy(masters).items():
                    blocks[block].copy_(working)
        return flat

    @torch.no_grad()
    def gather_trained(self) -> Weights | None:
        """Return the trained weights whole, on the first rank's CPU. Others get None."""
        is_first = self._mesh.get_local_rank() == 0
        gathered = {}
        for name, shard in self.trained_shards.items():
            whole = shard.full_tensor()
            if is_first:
                gathered[name] = whole.to("cpu", copy=True)
        return gathered if is_first else None


class RowSharding(Sharding):
    """Tells the optimiser which rows of each weight this rank holds."""

    def __init__(self, rank: int, ranks: int, shards: Mapping[Tensor, DTensor]) -> None:
        """`shards` maps each local master weight to the sharded tensor that it is part of."""
        self.rank = rank
        self._ranks = ranks
        self._shards = shards

    def shape(self, master: Tensor) -> torch.Size:
        return self._shards[master].shape

    def rows(self, master: Tensor) -> range:
        return row_range(self.shape(master)[0], self.rank, self._ranks)

    def whole(self, master: Tensor, own: Tensor) -> Tensor:
        like = self._shards[master]
        sharded = DTensor.from_local(own, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
        return sharded.full_tensor()


class _Unit(nn.Module):
    """Weights that FSDP gathers together. They are merged and quantised while they are whole."""

    def __init__(self, policy: Policy, shapes: Mapping[str, torch.Size], adapter: Adapted | None) -> None:
        super().__init__()
        self.names = list(shapes)
        self._policy = policy
        self._adapter = adapter
        self.masters = nn.ParameterList()
        for name, shape in shapes.items():
            is_frozen = adapter is not None and name in policy.parameters
            empty = torch.empty(shape, dtype=policy.master_dtype, device="meta")
            self.masters.append(nn.Parameter(empty, requires_grad=not is_frozen))

    def named(self) -> dict[str, Tensor]:
        return dict(zip(self.names, self.masters, strict=True))

    def working_copy(self, masters: Weights) -> dict[str, Tensor]:
        """Return the working copy of this unit's whole master weights, in blocks."""
        base = {name: weight for name, weight in masters.items() if name in self._policy.parameters}
        merged = replace(self._adapter, base=base, factors=masters) if self._adapter else base
        return self._policy.working_copy(merged)

    def forward(self, compute: Callable[..., Any], *inputs: Tensor) -> Any:
        def run(*inputs: Tensor) -> Any:
            return compute(self.working_copy(self.named()), *inputs)

        if inputs and self._policy.spec.recompute:
            return checkpoint(run, *inputs, use_reentrant=False)
        return run(*inputs)


def _by_layer(shapes: Mapping[str, torch.Size]) -> list[dict[str, torch.Size]]:
    """Group weights by layer, in order. Those outside the layers come first."""
    groups: dict[int, dict[str, torch.Size]] = defaultdict(dict)
    for name, shape in shapes.items():
        match = re.search(r"\.layers\.(\d+)\.", name)
        groups[int(match[1]) if match else _OUTSIDE_LAYERS][name] = shape
    return [groups[number] for number in sorted(groups)]
