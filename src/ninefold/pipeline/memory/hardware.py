"""The keys that describe machines, for planning a run away from them."""

from dataclasses import dataclass, replace

from ninefold.core.errors import InputError
from ninefold.core.settings import setting
from ninefold.rl.training.nodes import Node

GB = 10**9


@dataclass
class HardwareConfig:
    """The machines that memory is planned for. What is null is found by looking. No key here changes a result."""

    gpus: int | None = setting(None, at_least=0, at_most=64)
    """GPUs on each node. If it is set, `ninefold check` plans for the machines that this section describes, with no
    GPU, Ray or weights, and `ninefold run` is refused."""
    nodes: int = setting(1, at_least=1, at_most=128)
    """How many such nodes there are, not counting vLLM's. It needs `gpus`."""
    cpus: int = setting(64, at_least=1, at_most=4096)
    """Cores on each such node."""
    gpu_gb: float | None = setting(None, above=0)
    """Each GPU's memory, in units of 10^9 bytes. In a run, it takes the place of the size that was found."""
    host_gb: float | None = setting(None, above=0)
    """Each node's main memory. In a run, it takes the place of the size that was found."""

    @property
    def is_described(self) -> bool:
        """Whether the machines are only described, and so cannot be looked at or run on."""
        return self.gpus is not None

    def check(self, *, only_planning: bool) -> None:
        """Refuse a description that is not whole, or one that is given to a command that needs real machines."""
        if self.is_described and not only_planning:
            raise InputError("hardware.gpus: describes machines for `ninefold check` alone; leave it out here")
        if self.nodes > 1 and not self.is_described:
            raise InputError("hardware.gpus: is needed with hardware.nodes; give the GPUs on each node, or 0")
        if self.gpus and self.gpu_gb is None:
            raise InputError("hardware.gpu_gb: is needed with hardware.gpus; give each GPU's memory")

    def described_nodes(self) -> list[Node] | None:
        """Return the nodes that are described, if any are."""
        return None if self.gpus is None else [self.resized(Node(self.cpus, self.gpus))] * self.nodes

    def resized(self, node: Node) -> Node:
        """Return a node with the sizes of memory that are set here in place of its own."""
        if self.gpu_gb and node.gpus:
            node = replace(node, gpu_bytes=round(self.gpu_gb * GB))
        if self.host_gb:
            node = replace(node, host_bytes=round(self.host_gb * GB))
        return node
