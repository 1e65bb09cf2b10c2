"""How weights get from where they are trained to where they are sampled.

A learner publishes a `WeightHandle`. When there is something to sample, a `WeightSync` has the handle's holder put
the working copy (merged with any adapter, and quantised) where the actors can read it.
"""

import contextlib
import copy
import functools
import secrets
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from numpy.typing import NDArray

from ninefold.core.cluster import Cluster
from ninefold.core.disk import PARTIAL
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.models.policy import Policy, PolicySpec, meta_model, saved_tensors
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
        """Make the weights readable, and return what an actor needs to find them."""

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


class DiskWeightSync:
    """Weights for vLLM servers, as a folder that they can read. Only the latest version is kept."""

    def __init__(self, folder: Path, renderer: Renderer) -> None:
        self._folder = folder.resolve()
        self._renderer = renderer
        self._written: WeightHandle | None = None
        self._latest: Path | None = None

    def put(self, weights: WeightHandle) -> Path:
        if self._latest is None or weights != self._written:
            self._remove_latest()
            self._latest = self._folder / secrets.token_hex(8)
            weights.use(functools.partial(write_served, self._latest, renderer=self._renderer))
            self._written = weights
        return self._latest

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


def as_bytes(flat: torch.Tensor) -> NDArray[Any]:
    """View a policy's flat weights as bytes on the CPU. Ray shares NumPy arrays, which have no bf16."""
    return flat.view(torch.uint8).cpu().numpy()


def write_served(folder: Path, policy: Policy, renderer: Renderer) -> None:
    """Write a policy's working copy as a new folder for vLLM, whole or not at all.

    Rows of the embeddings beyond the tokenizer's are cut, since vLLM would sample them.
    """
    config = copy.deepcopy(policy.spec.config)
    config.vocab_size = policy.spec.vocabulary_size
    shapes = {name: weight.shape for name, weight in saved_tensors(meta_model(config)).items()}
    weights = {name: weight[: shapes[name][0]] for name, weight in policy.parameters.items()}
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL, ".", folder.parent) as scratch:
        save_checkpoint(Path(scratch, "model"), config, weights, renderer)
        Path(scratch, "model").rename(folder)
