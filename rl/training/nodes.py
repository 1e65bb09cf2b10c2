"""The machines that a run can use: this one, or the nodes of a Ray cluster."""

from collections.abc import Sequence
from dataclasses import dataclass

from ninefold.core.cluster import Cluster, RayNode
from ninefold.core.cluster.private import offered_cpus
from ninefold.core.errors import InputError
from ninefold.rl.models.hardware import Hardware, probe


@dataclass(frozen=True)
class Node:
    """One machine, as found or as described. A size is None where it is not known."""

    cpus: float
    gpus: int = 0
    gpu_bytes: int | None = None
    """The memory of each GPU, or of the smallest if they differ."""
    host_bytes: int | None = None
    fast_bf16: frozenset[str] = frozenset({"cuda"})
    """Its kinds of device that have instructions for bf16 matmuls."""
    ray: RayNode | None = None
    """What a cluster that was joined says of it."""

    def __str__(self) -> str:
        return f"{self.cpus:g} CPUs and {self.gpus} GPUs"


def local_nodes(device: str) -> list[Node]:
    """Return this machine, as the only node. `device` is the setting: with cpu, no GPU is touched or counted."""
    hardware = probe(device != "cpu")
    return [_node(hardware, offered_cpus(), len(hardware.gpus))]


def cluster_nodes(cluster: Cluster, device: str) -> list[Node]:
    """Ask each of a cluster's nodes what it has. The driver's comes first.

    If the driver does not see the GPUs that Ray has on its machine, it is a node of its own, with no CPUs to offer.
    """
    with_gpus = device != "cpu"
    listed = cluster.await_nodes()
    found = cluster.run_on_each(listed, probe, with_gpus)
    nodes = []
    for entry, hardware in zip(listed, found, strict=True):
        gpus = entry.gpus if with_gpus and entry.cpus else 0
        if len(hardware.gpus) < gpus:
            raise InputError(
                f"device: Ray lists {gpus} GPUs on {entry.address}, but PyTorch there sees {len(hardware.gpus)}. "
                "Install a CUDA build of PyTorch there, or set device=cpu"
            )
        nodes.append(_node(hardware, entry.cpus, gpus, entry))

    own = probe(with_gpus)
    rays_gpus = found[0].gpus[: nodes[0].gpus]
    sees_rays_gpus = own.gpus[0] in rays_gpus if own.gpus else not rays_gpus
    return nodes if sees_rays_gpus else [_node(own, 0, min(len(own.gpus), 1)), *nodes]


def device_of(nodes: Sequence[Node], name: str) -> str:
    """Resolve the `device` setting to cuda or cpu. `auto` takes cuda if any node has a GPU."""
    has_gpu = any(node.gpus for node in nodes)
    if name == "cuda" and not has_gpu:
        why = "no node of the Ray cluster has a GPU" if nodes[-1].ray else "PyTorch sees no GPU"
        raise InputError(f"device: cuda was asked for, but {why}")
    return "cuda" if has_gpu and name != "cpu" else "cpu"


def _node(hardware: Hardware, cpus: float, gpus: int, entry: RayNode | None = None) -> Node:
    return Node(cpus, gpus, hardware.gpu_bytes if gpus else None, hardware.host_bytes, hardware.fast_bf16, entry)
