"""Expert parallelism: rows travel to their experts, and copies of hot experts to the ranks that would sit idle.

Every rank already holds a run of each layer's experts, as its rows of their weights. N neighbouring ranks exchange
rows. Where there are more ranks than N, those at the same place in their groups share a home, which FSDP2 gathers:

    rank             0   1 | 2   3        with 4 ranks, N = 2 and 8 experts
    holds           01  23 | 45  67
    is home to    0145 2367|0145 2367

So what a rank stores, and with it a checkpoint, does not depend on N.
"""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh

from ninefold.rl.models.forward import experts
from ninefold.rl.models.kernels.layers import swiglu
from ninefold.rl.training.learners.expert_plan import Counts, ExpertPlan, homes


@dataclass(frozen=True)
class ExpertRanks:
    """This rank's two groups."""

    exchange: DeviceMesh
    """The N ranks that have all the experts between them."""
    home: DeviceMesh
    """The ranks that are home to the same experts as this one."""
    balance: bool = True

    @staticmethod
    def form(size: int, balance: bool, device: str, timeout: datetime.timedelta) -> "ExpertRanks":
        """Split the ranks into groups of `size`. All must call this together."""
        grid = np.arange(distributed.get_world_size()).reshape(-1, size)
        groups = (distributed.new_subgroups_by_enumeration(each.tolist(), timeout)[0] for each in (grid, grid.T))
        exchange, home = (DeviceMesh.from_group(group, device) for group in groups)
        return ExpertRanks(exchange, home, balance)

    def by_home(self, count: int) -> Tensor:
        """Return [N, count / N]: the experts of each home, in the order of its gathered weights."""
        return torch.arange(count).view(self.home.size(), self.exchange.size(), -1).transpose(0, 1).flatten(1)


@dataclass
class RankLoads:
    """The rows that ranks computed, summed over exchanges. Each exchange takes as long as its busiest rank."""

    mean: float = 0
    busiest: int = 0
    busiest_at_home: int = 0
    most_copies: int = 0

    def add(self, plan: ExpertPlan) -> None:
        self.mean += float(plan.home_loads.mean())
        self.busiest += int(plan.shares.sum(1).max())
        self.busiest_at_home += int(plan.home_loads.max())
        self.most_copies = max(self.most_copies, int(plan.copies.sum(1).max()))


def load_metrics(by_rank: Sequence[RankLoads]) -> dict[str, float]:
    """Return a step's metrics, or none if no rows were exchanged."""
    mean = sum(loads.mean for loads in by_rank)
    if not mean:
        return {}
    return {
        "busiest_rank": sum(loads.busiest for loads in by_rank) / mean,
        "busiest_rank_unbalanced": sum(loads.busiest_at_home for loads in by_rank) / mean,
        "expert_copies": max(loads.most_copies for loads in by_rank),
    }


class ExpertExchange:
    """Runs a model's routed experts across the ranks. All ranks must run the same layers, forward and backward."""

    def __init__(self, ranks: ExpertRanks, count: int, device: torch.device) -> None:
        """`count` is the number of experts in a layer."""
        by_home = ranks.by_home(count).to(device)
        self._rank = ranks.exchange.get_local_rank()
        self._group = ranks.exchange.get_group()
        self._balance = ranks.balance
        # The plan takes each home's experts to be a run, so they are numbered anew.
        self._numbers = by_home.flatten().argsort()
        self.home_experts = by_home[self._rank]
        self.loads = RankLoads()

    def mix(
        self,
        hidden: Tensor,
        chosen: Tensor,
        weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        quantize_input: experts.Activation,
        glu: experts.Activation = swiglu,
    ) -> Tensor:
        """Return what `experts.mix` does, given the weights of only this rank's home experts."""
        row_experts = self._numbers[chosen.flatten().long()]
        plan = self._plan(row_experts)
        routes = _Routes.of(plan, self._rank, hidden.device)
        sent = row_experts.argsort(stable=True)[routes.by_destination]
        # Each row is picked once, so the backward pass adds nothing up in bf16.
        rows = quantize_input(hidden)[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1).index_select(0, sent)
        lent = [weight.index_select(0, routes.lent) for weight in (gate_up, down)]
        splits = [routes.row_splits, routes.copy_splits, routes.copy_splits]
        rows, gate_up_copies, down_copies = _AllToAll.apply(self._group, splits, rows, *lent)

        def activate(x: Tensor) -> Tensor:
            return quantize_input(glu(x))

        at_home, visiting = rows.index_select(0, routes.by_expert).split([sum(routes.home_rows), sum(routes.copy_rows)])
        results = [
            experts.run_sorted(at_home, routes.home_rows, gate_up, down, activate),
            experts.run_sorted(visiting, routes.copy_rows, gate_up_copies, down_copies, activate),
        ]
        computed = torch.cat(results).index_select(0, routes.by_expert.argsort())
        (returned,) = _AllToAll.apply(self._group, [routes.row_splits.reversed()], computed)
        by_token = returned.index_select(0, sent.argsort()).unflatten(0, chosen.shape)
        return (by_token * weights.to(hidden).unsqueeze(-1)).sum(1)

    def _plan(self, row_experts: Tensor) -> ExpertPlan:
        own = row_experts.bincount(minlength=len(self._numbers))
        counts = [torch.empty_like(own) for _ in range(self._group.size())]
        distributed.all_gather(counts, own, self._group)
        plan = ExpertPlan.of(torch.stack(counts).cpu().numpy(), self._balance)
        self.loads.add(plan)
        return plan


class _Splits(NamedTuple):
    """How many rows of a tensor go to each rank, and come from each."""

    sent: list[int]
    received: list[int]

    def reversed(self) -> "_Splits":
        return _Splits(self.received, self.sent)


class _Routes(NamedTuple):
    """One rank's part in a plan."""

    by_destination: Tensor
    """The order in which its rows, sorted by expert, are sent."""
    row_splits: _Splits
    lent: Tensor
    """Which of its home experts it sends, in order of destination."""
    copy_splits: _Splits
    by_expert: Tensor
    """The order in which the rows that it receives are computed: its home experts', and then its copies'."""
    home_rows: list[int]
    copy_rows: list[int]

    @staticmethod
    def of(plan: ExpertPlan, rank: int, device: torch.device) -> "_Routes":
        transfers = plan.transfers()
        outgoing = transfers[rank]
        incoming = transfers[:, rank]
        ranks, count = plan.counts.shape
        is_home = homes(ranks, count)[rank]
        copied = plan.copies[rank]
        lent = plan.copies[:, is_home]
        destinations = np.tile(np.arange(ranks), count).repeat(outgoing.T.flatten())
        places = np.tile(np.arange(count) + count * ~is_home, ranks).repeat(incoming.flatten())

        def upload(indices: Counts) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(indices)).to(device)

        return _Routes(
            by_destination=upload(destinations.argsort(stable=True)),
            row_splits=_Splits(outgoing.sum(1).tolist(), incoming.sum(1).tolist()),
            lent=upload(lent.nonzero()[1]),
            copy_splits=_Splits(lent.sum(1).tolist(), copied.reshape(ranks, -1).sum(1).tolist()),
            by_expert=upload(places.argsort(stable=True)),
            home_rows=plan.shares[rank, is_home].tolist(),
            copy_rows=plan.shares[rank, copied].tolist(),
        )


class _AllToAll(torch.autograd.Function):
    """Exchanges tensors' rows, and sends their gradients back the same way. So a copy's gradient reaches its home.

    It is one node for all the tensors. A rank with no copy then still takes part in the exchange of their gradients.
    """

    @staticmethod
    def forward(ctx: Any, group: Any, splits: Sequence[_Splits], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        ctx.splits = splits
        return tuple(_all_to_all(tensor, own, group) for tensor, own in zip(tensors, splits, strict=True))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(gradients, ctx.splits, strict=True)
        return None, None, *(_all_to_all(gradient, own.reversed(), ctx.group) for gradient, own in pairs)


def _all_to_all(tensor: Tensor, splits: _Splits, group: Any) -> Tensor:
    received = tensor.new_empty(sum(splits.received), *tensor.shape[1:])
    distributed.all_to_all_single(received, tensor.contiguous(), splits.received, splits.sent, group)
    return received
