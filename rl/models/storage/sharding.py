"""Which rows of a weight each FSDP2 rank holds."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from ninefold.rl.models.policy import Weights


def row_range(rows: int, rank: int, ranks: int) -> range:
    """Return a rank's share of so many rows. The last ranks may have fewer, or none."""
    rows_per_rank = -(-rows // ranks)
    return range(rows)[rank * rows_per_rank : (rank + 1) * rows_per_rank]


def own_rows(weight: Tensor, mesh: DeviceMesh | None) -> Tensor:
    """Return this rank's rows of a weight. With no mesh, that is all of them."""
    if mesh is None:
        return weight
    if isinstance(weight, DTensor):
        return weight.to_local()
    rows = row_range(len(weight), mesh.get_local_rank(), mesh.size())
    return weight[rows.start : rows.stop]


def scatter_rows(load: Callable[[], Weights], mesh: DeviceMesh) -> dict[str, Tensor]:
    """Have the first rank alone load fp32 weights that cannot be read by rows, and send each rank its own."""
    whole = load() if mesh.get_local_rank() == 0 else {}
    message: list[Any] = [{name: weight.shape for name, weight in whole.items()}]
    distributed.broadcast_object_list(message)
    rows = {}
    for name, shape in message[0].items():
        weight = whole[name] if whole else torch.empty(shape)
        rows[name] = distribute_tensor(weight, mesh, [Shard(0)]).to_local().to("cpu", copy=True)
    return rows
