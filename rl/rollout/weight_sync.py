"""How weights get from where they are trained to where they are sampled.

A learner publishes a `WeightHandle`. When there is something to sample, a `WeightSync` has the handle's holder put
the working copy (merged with any adapter, and quantised) where the actors can read it.
"""

import contextlib
import functools
import secrets
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from numpy.typing import NDArray

from ninefold.core.cluster import Cluster
from ninefold.core.disk import PARTIAL
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.inference.vllm.checks import can_broadcast
from ninefold.rl.inference.vllm.client import VllmClient
from ninefold.rl.inference.vllm.nccl import NcclGroup
from ninefold.rl.inference.vllm.transfer import Group, send_weights
from ninefold.rl.inference.vllm.weights import served_model
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.models.storage.checkpoint import save_checkpoint


class WeightHolder(Protocol):
    """Whatever has a model's weights: this process, or the learner's ranks."""

    spec: PolicySpec
    version: int

    def share_weights(self, cluster: Cluster) -> Any:
        """Put the working copy's bytes in Ray's object store, and return the reference."""

    def with_working_copy(self, action: Callable[[Policy], None]) -> None:
        """Call `action` once, on the whole working copy, in a process that has it. It must be picklable."""


@dataclass(frozen=True)
class WeightHandle:
    """Names one version of a model's weights, and copies nothing. It is valid until the learner's next update."""

    _holder: WeightHolder
    version: int

    @property
    def spec(self) -> PolicySpec:
        return self._holder.spec

    def share(self, cluster: Cluster) -> Any:
        """Put these weights in Ray's object store, and return the reference."""
        self._check_current()
        return self._holder.share_weights(cluster)

    def use(self, action: Callable[[Policy], None]) -> None:
        """Call `action` on a policy with these weights, in the process that has them."""
        self._check_current()
        self._holder.with_working_copy(action)

    def _check_current(self) -> None:
        if self._holder.version != self.version:
            raise RuntimeError(f"version {self.version} of the weights was replaced by {self._holder.version}")


class WeightSync(Protocol):
    """A way to bring weights to the rollout actors."""

    def put(self, weights: WeightHandle) -> Any:
        """Make the weights readable, and return what an actor needs to find them. Later updates do not change them."""

    def clear(self) -> None:
        """Let go of whatever `put` has kept."""


class ObjectStoreWeightSync:
    """Weights for the built-in engines, in Ray's shared memory. Actors on a CPU run straight from there."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def put(self, weights: WeightHandle) -> Any:
        return weights.share(self._cluster)

    def clear(self) -> None:
        """Nothing is kept. Ray frees a version when its batch has been sampled, so two are never there at once."""


@dataclass(frozen=True)
class ServedWeights:
    """What an actor needs to sample on vLLM under one version of the weights."""

    servers: Sequence[VllmClient]
    """One for each actor."""
    tag: str
    """What a server calls these weights while it has them. No other version, in any run, has the same."""
    folder: Path | None = None
    """Where a server can read them. With None, they were sent to the servers, and no other copy is kept."""


class DiskWeightSync:
    """Weights for vLLM servers, as a folder that they can read. Only the latest version is kept."""

    def __init__(self, servers: Sequence[VllmClient], folder: Path, renderer: Renderer) -> None:
        self._servers = servers
        self._folder = folder.resolve()
        self._renderer = renderer
        self._written: WeightHandle | None = None
        self._latest: Path | None = None

    def put(self, weights: WeightHandle) -> ServedWeights:
        if self._latest is None or weights != self._written:
            self._remove_latest()
            self._latest = self._folder / _new_tag()
            weights.use(functools.partial(write_served, self._latest, renderer=self._renderer))
            self._written = weights
        return ServedWeights(self._servers, self._latest.name, self._latest)

    def clear(self) -> None:
        self._remove_latest()
        with contextlib.suppress(OSError):
            self._folder.rmdir()

    def _remove_latest(self) -> None:
        """Remove only this object's own version, since other commands share the folder."""
        if self._latest:
            shutil.rmtree(self._latest, ignore_errors=True)
        self._latest = None
        self._written = None


class BroadcastWeightSync:
    """Weights for vLLM servers, by their own transfer interface. `put` returns once every server has them.

    It pauses the servers, so no batch may be running.
    """

    def __init__(self, servers: Sequence[VllmClient], new_group: Callable[[], Group]) -> None:
        self._servers = servers
        self._new_group = new_group
        self._sent: WeightHandle | None = None
        self._tag: str | None = None

    def put(self, weights: WeightHandle) -> ServedWeights:
        # A server that has restarted has lost its place in the group, with the weights.
        rejoin = any(server.weights_tag() != self._tag for server in self._servers)
        if self._tag is None or rejoin or weights != self._sent:
            self._tag = _new_tag()
            send = functools.partial(
                send_weights, servers=self._servers, tag=self._tag, new_group=self._new_group, rejoin=rejoin
            )
            weights.use(send)
            self._sent = weights
        return ServedWeights(self._servers, self._tag)

    def clear(self) -> None:
        self._sent = None


def vllm_weight_sync(
    servers: Sequence[VllmClient], device: str, folder: Path, renderer: Renderer, on_loopback: bool = False
) -> WeightSync:
    """Return a broadcast if a learner on `device` and all the servers can take part, and else a sync by `folder`."""
    if can_broadcast(servers, device, on_loopback):
        return BroadcastWeightSync(servers, NcclGroup)
    return DiskWeightSync(servers, folder, renderer)


def _new_tag() -> str:
    return secrets.token_hex(8)


def as_bytes(flat: torch.Tensor) -> NDArray[Any]:
    """View a policy's flat weights as bytes on the CPU. Ray shares NumPy arrays, which have no bf16."""
    return flat.view(torch.uint8).cpu().numpy()


def write_served(folder: Path, policy: Policy, renderer: Renderer) -> None:
    """Write a policy's working copy as a new folder for vLLM, whole or not at all."""
    config, weights = served_model(policy)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL, ".", folder.parent) as scratch:
        save_checkpoint(Path(scratch, "model"), config, weights, renderer)
        Path(scratch, "model").rename(folder)
