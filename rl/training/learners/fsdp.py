"""One rank's rows of a model's working copy, which FSDP2 gathers a layer at a time.

Rows are merged and quantised where they lie, once for each update, and cross the wire in the compute dtype.
The embeddings and the head serve every chunk of every micro-batch, so they are gathered once for them all.
So is an encoder of pictures, which one rank may need when another does not.
With expert parallelism, a rank gathers only the experts that it is home to.
"""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from ninefold.rl.models.flat import FlatLayout
from ninefold.rl.models.forward.decoder import Decoder, Layer, layer_weights
from ninefold.rl.models.forward.experts import expert_count, is_routed_expert
from ninefold.rl.models.policy import Policy, PolicySpec, Weights
from ninefold.rl.models.storage.sharding import row_range
from ninefold.rl.models.vision.config import is_in_encoder
from ninefold.rl.training.learners.expert_parallel import ExpertExchange, ExpertRanks
from ninefold.rl.training.learners.gradients import leaves_adding_to
from ninefold.rl.training.optim.optimizers import Sharding

T = TypeVar("T")
Leaves = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]
"""Takes blocks of the working copy, and returns what the forward pass is to run on."""
# torch 2.13 deprecates the only names that 2.11 has.
_all_gather = getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor
_reduce_scatter = getattr(distributed, "reduce_scatter_single", None) or distributed.reduce_scatter_tensor


class FsdpModel:
    """A working copy that is sharded by rows. All ranks must call its methods together, except for `load`."""

    def __init__(
        self, spec: PolicySpec, mesh: DeviceMesh, expert_ranks: ExpertRanks | None, *, has_gradients: bool = False
    ) -> None:
        """The rows are in the compute dtype. With `has_gradients` they are in the masters', as FSDP's gradients are."""
        self.policy = Policy(spec, weightless=True)
        self.shapes = {name: weight.shape for name, weight in self.policy.parameters.items()}
        self._mesh = mesh
        dtype = self.policy.master_dtype if has_gradients else self.policy.dtype

        outside, layers = _by_layer(self.shapes)
        make_layer = functools.partial(_Layer, self.policy.layout, dtype=dtype, trained=has_gradients)
        precision = MixedPrecisionPolicy(self.policy.dtype, self.policy.master_dtype, cast_forward_inputs=False)
        self.exchange = self._start_exchange(expert_ranks)
        self._experts: dict[int, _Layer] = {}
        self._layers = []
        for index, shapes in enumerate(layers):
            routed = [name for name in shapes if is_routed_expert(name)]
            if expert_ranks and self.exchange and routed:
                count = len(self.exchange.home_experts)
                self._experts[index] = make_layer({name: torch.Size([count, *shapes.pop(name)[1:]]) for name in routed})
                fully_shard(self._experts[index], mesh=expert_ranks.home, mp_policy=precision)
            self._layers.append(make_layer(shapes, recompute=spec.recompute))
            fully_shard(self._layers[index], mesh=mesh, mp_policy=precision)
        modules = [*self._layers, *self._experts.values()]
        self._root = _Root(modules)
        fully_shard(self._root, mesh=mesh, mp_policy=precision)
        self._root.to_empty(device=self.policy.device)
        self._shards: dict[str, Any] = {name: shard for module in modules for name, shard in module.named().items()}
        self._outside = {
            name: torch.empty(len(own_range(shape, mesh)), *shape[1:], dtype=dtype, device=self.policy.device)
            for name, shape in outside.items()
        }

    @property
    def rows(self) -> dict[str, Tensor]:
        """This rank's rows of each weight."""
        return self._outside | {name: shard.detach().to_local() for name, shard in self._shards.items()}

    @torch.no_grad()
    def load(self, masters: Weights) -> None:
        """Make the working copy from this rank's rows of some master weights.

        MX blocks run along a matrix's inputs, and here rows are outputs or whole experts, so no block spans two ranks.
        """
        for name, rows in self.rows.items():
            if len(rows):
                rows.copy_(self.policy.quantize(name, masters[name]))

    @contextlib.contextmanager
    def ready(self, leaves: Leaves = dict) -> Iterator[None]:
        """Within this, `policy` can apply its head, and `call` can be used. `leaves` is given every gathered block."""
        with self._running_on(leaves(self._gather_outside()), leaves):
            yield

    @contextlib.contextmanager
    def summing_gradients(self, gradients: dict[str, Tensor]) -> Iterator[None]:
        """Be `ready`, and afterwards put this rank's rows of each weight's gradient, over all ranks, in `gradients`."""
        layout = self.policy.layout
        blocks = self._gather_outside()
        totals = {block: torch.zeros_like(each, dtype=self.policy.master_dtype) for block, each in blocks.items()}
        try:
            with self._running_on(leaves_adding_to(totals, blocks, self.policy.spec), dict):
                yield
            for block, total in totals.items():
                for name, part in layout.members(block, total).items():
                    gradients[name] = sum_rows(part, self._mesh)
            for name, shard in self._shards.items():
                # FSDP takes the mean over ranks. A router's bias has no gradient.
                own = torch.zeros_like(shard.detach().to_local()) if shard.grad is None else shard.grad.to_local()
                gradients[name] = own.mul_(shard.device_mesh.size())
        finally:
            self._root.zero_grad()

    def call(self, compute: Callable[[], T]) -> T:
        """Run `compute`, which may make one forward pass with `policy`."""
        result: T = self._root(compute)
        return result

    def gather_working_copy(self) -> Tensor | None:
        """Return a copy of the whole working copy as a policy's `flat`, on the first rank's CPU. Others get None."""
        layout = self.policy.layout
        flat = torch.empty(layout.size, dtype=self.policy.dtype) if self._mesh.get_local_rank() == 0 else None
        places = {} if flat is None else layout.named(flat)
        for name, whole in self._gather(self.shapes):
            if places:
                places[name].copy_(whole)
        return flat

    def _start_exchange(self, ranks: ExpertRanks | None) -> ExpertExchange | None:
        """A teacher with no experts, or with some that do not divide among the ranks, is sharded as usual."""
        if ranks is None:
            return None
        count = expert_count(self.policy.parameters)
        if not count or count % self._mesh.size():
            return None
        exchange = ExpertExchange(ranks, count, self.policy.device)
        assert isinstance(self.policy.network, Decoder)
        self.policy.network.mix_experts = exchange.mix
        return exchange

    def _gather(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        rows = self.rows
        for name in names:
            yield name, gather_rows(rows[name].to(self.policy.dtype), self.shapes[name], self._mesh)

    def _gather_outside(self) -> dict[str, Tensor]:
        return self.policy.layout.joined(dict(self._gather(self._outside)))

    @contextlib.contextmanager
    def _running_on(self, outside: Mapping[str, Tensor], leaves: Leaves) -> Iterator[None]:
        assert isinstance(self.policy.network, Decoder)
        self.policy.network.call_layer = functools.partial(_call_layer, self._layers, self._experts, leaves)
        try:
            with self.policy.running_on(outside):
                yield
        finally:
            self.policy.network.call_layer = functools.partial(_call_layer, self._layers, self._experts, dict)


class ReplicatedModel:
    """A working copy that every rank has whole, for a teacher that cannot be sharded. It is used as an `FsdpModel`."""

    def __init__(self, spec: PolicySpec) -> None:
        self.policy = Policy(spec, weightless=True)
        self.ready = contextlib.nullcontext

    def load(self, masters: Weights) -> None:
        self.policy.load(masters)

    def call(self, compute: Callable[[], T]) -> T:
        return compute()


def teacher_on_ranks(
    mesh: DeviceMesh, expert_ranks: ExpertRanks | None, spec: PolicySpec
) -> FsdpModel | ReplicatedModel:
    """Return an empty working copy for a teacher, sharded if its forward pass allows."""
    return FsdpModel(spec, mesh, expert_ranks) if spec.tier == "fused" else ReplicatedModel(spec)


class RowSharding(Sharding):
    """Tells the optimiser which rows of each weight this rank holds."""

    def __init__(self, mesh: DeviceMesh, shapes: Mapping[Tensor, torch.Size]) -> None:
        """`shapes` maps this rank's rows of each master weight to the whole weight's shape."""
        self.rank = mesh.get_local_rank()
        self._mesh = mesh
        self._shapes = shapes

    def shape(self, master: Tensor) -> torch.Size:
        return self._shapes[master]

    def rows(self, master: Tensor) -> range:
        return own_range(self.shape(master), self._mesh)

    def whole(self, master: Tensor, own: Tensor) -> Tensor:
        return gather_rows(own, self.shape(master), self._mesh)


def own_range(shape: torch.Size, mesh: DeviceMesh) -> range:
    """Return this rank's rows of a weight of this shape."""
    return row_range(shape[0], mesh.get_local_rank(), mesh.size())


def gather_rows(own: Tensor, shape: torch.Size, mesh: DeviceMesh) -> Tensor:
    """Return a whole tensor of this shape, from every rank's rows."""
    most = len(row_range(shape[0], 0, mesh.size()))
    if len(own) < most:
        own = torch.cat([own, own.new_zeros(most - len(own), *shape[1:])])
    whole = own.new_empty(most * mesh.size(), *shape[1:])
    _all_gather(whole, own.contiguous(), mesh.get_group())
    return whole[: shape[0]]


def sum_rows(whole: Tensor, mesh: DeviceMesh) -> Tensor:
    """Return this rank's rows of the sum of every rank's tensor."""
    most = len(row_range(len(whole), 0, mesh.size()))
    missing = most * mesh.size() - len(whole)
    padded = torch.cat([whole, whole.new_zeros(missing, *whole.shape[1:])]) if missing else whole
    own = whole.new_empty(most, *whole.shape[1:])
    _reduce_scatter(own, padded, group=mesh.get_group())
    return own[: len(own_range(whole.shape, mesh))]


class _Root(nn.Module):
    """FSDP's root. It has no weights, and is how FSDP knows where a forward and a backward pass begin."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()


class _Layer(nn.Module):
    """One layer's weights, which are whole during its forward pass and again during its backward pass."""

    def __init__(
        self,
        layout: FlatLayout,
        shapes: Mapping[str, torch.Size],
        dtype: torch.dtype,
        trained: bool,
        recompute: bool = False,
    ) -> None:
        super().__init__()
        self._layout = layout
        self._names = list(shapes)
        self._recompute = recompute
        self.weights = nn.ParameterList(
            nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), trained) for shape in shapes.values()
        )

    def named(self) -> dict[str, Tensor]:
        return dict(zip(self._names, self.weights, strict=True))

    def forward(self, compute: Callable[[Mapping[str, Tensor], Tensor], T], hidden: Tensor) -> T:
        """`compute` takes the layer's blocks and the hidden states."""
        weights = self.named()
        if self._recompute and torch.is_grad_enabled():
            result: T = checkpoint(lambda x: compute(self._layout.joined(weights), x), hidden, use_reentrant=False)
            return result
        blocks = self._layout.joined(weights)
        with _joined_again_for_backward(self._layout, weights, blocks):
            return compute(blocks, hidden)


def _joined_again_for_backward(
    layout: FlatLayout, weights: Weights, blocks: Weights
) -> torch.autograd.graph.saved_tensors_hooks:
    """Keep autograd from saving the blocks that are copies of several weights. FSDP frees only the weights."""
    copies = {id(whole.untyped_storage()): block for block, whole in blocks.items() if len(layout.names(block)) > 1}

    def pack(saved: Tensor) -> Any:
        block = copies.get(id(saved.untyped_storage()))
        return saved.detach() if block is None else (block, saved.shape, saved.stride(), saved.storage_offset())

    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        block, *view = packed
        return torch.cat([weights[name].detach() for name in layout.names(block)]).as_strided(*view)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _call_layer(
    layers: list[_Layer], experts: dict[int, _Layer], leaves: Leaves, index: int, layer: Layer, hidden: Tensor
) -> Any:
    def with_home_experts(home: Mapping[str, Tensor], hidden: Tensor) -> Any:
        return layers[index](lambda blocks, x: layer(layer_weights(leaves({**blocks, **home}))[index], x), hidden)

    return experts[index](with_home_experts, hidden) if index in experts else with_home_experts({}, hidden)


def _by_layer(shapes: Mapping[str, torch.Size]) -> tuple[dict[str, torch.Size], list[dict[str, torch.Size]]]:
    """Return the weights outside the layers, and each layer's."""
    outside = {}
    layers: dict[int, dict[str, torch.Size]] = defaultdict(dict)
    for name, shape in shapes.items():
        match = re.search(r"\.layers\.(\d+)\.", name)
        if match and not is_in_encoder(name):
            layers[int(match[1])][name] = shape
        else:
            outside[name] = shape
    return outside, [layers[number] for number in sorted(layers)]
