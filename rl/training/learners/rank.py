"""One Ray worker of the sharded learner. FSDP2 gives it some rows of every weight, and gathers a layer at a time."""

import datetime
import functools
import os
import re
import socket
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from ninefold.rl.models.forward.decoder import Decoder, Layer, layer_weights
from ninefold.rl.models.forward_stats import ForwardStats
from ninefold.rl.models.lora import Adapted
from ninefold.rl.models.packing import MicroBatch, TrainingSample
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.training.learners.base import Loss, chunks, means
from ninefold.rl.training.optim.optimizers import OptimConfig, Sharding
from ninefold.rl.training.optim.updater import Updater

Arrays = dict[str, NDArray[Any]]
_FILLER = [TrainingSample([0, 0], [1])]


class Rank:
    def __init__(self, rank: int, ranks: int, threads: int, seconds: float) -> None:
        torch.set_num_threads(threads)
        self._rank, self._ranks, self._timeout = rank, ranks, datetime.timedelta(seconds=seconds)
        self._store: distributed.TCPStore | None = None

    def host(self, address: Callable[[], str]) -> tuple[str, int]:
        """Open the meeting point. Left to itself, torch would listen on every interface."""
        listener = socket.create_server((address(), 0))
        host, port = listener.getsockname()
        self._store = distributed.TCPStore(
            host, port, self._ranks, True, self._timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def join(self, host: str, port: int, device: str) -> None:
        if host.startswith("127."):
            os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        store = self._store or distributed.TCPStore(host, port, self._ranks, False, self._timeout)
        backend = "nccl" if device == "cuda" else "gloo"
        distributed.init_process_group(backend, None, self._timeout, self._ranks, self._rank, store)
        self._mesh = init_device_mesh(device, (self._ranks,))

    def begin(
        self,
        spec: PolicySpec,
        arrays: Arrays,
        adapter: Adapted | None,
        config: OptimConfig,
        steps: int,
        temperature: float,
    ) -> None:
        """`adapter` has no tensors: it says which of `arrays` are its factors."""
        self._policy, self._temperature = Policy(spec, weightless=True), temperature
        layers: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for name, array in arrays.items():
            number = re.search(r"\.layers\.(\d+)\.", name)
            # Ray's shared memory is read-only, which torch warns of although FSDP only copies from it.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                layers[int(number[1]) if number else -1][name] = torch.from_numpy(array)
        self._root, *units = (_Unit(self._policy, layers[number], adapter) for number in sorted(layers))
        self._root.layers = nn.ModuleList(units)
        for unit in (*units, self._root):
            fully_shard(unit, mesh=self._mesh)

        def through(index: int, layer: Layer, hidden: Tensor) -> Any:
            return units[index](lambda weights, hidden: layer(layer_weights(weights)[index], hidden), hidden)

        assert isinstance(self._policy.network, Decoder)
        self._policy.network.through = through
        self._shards: dict[str, Any] = {
            name: shard for unit in (self._root, *units) for name, shard in unit.named().items() if shard.requires_grad
        }
        self._masters = {name: shard.detach().to_local() for name, shard in self._shards.items()}
        sharding = _Rows(self._rank, self._ranks, {self._masters[name]: s for name, s in self._shards.items()})
        self._updater = Updater(config, spec.config, self._masters, steps, sharding)

    def step(
        self, batches: Sequence[Sequence[TrainingSample]], rounds: int, count: int, loss: Loss
    ) -> dict[str, float]:
        """`count` is the trained tokens of all ranks. Each runs `rounds` micro-batches, as they gather together."""

        def backward(stats: ForwardStats) -> tuple[dict[str, float], float]:
            self._root.zero_grad()
            sums, measured = list[dict[str, float]](), ForwardStats(stats.balance, stats.threshold)
            for number in range(rounds):
                real = number < len(batches)
                (batch,) = self._policy.packs(batches[number] if real else _FILLER, replay=True, whole=True)
                batch.stats = measured if real else None
                total = self._root(
                    functools.partial(self._loss, batch, loss if real else lambda logprobs, *_: logprobs, sums, real)
                )
                # FSDP takes the mean over ranks.
                (total * (real * self._ranks / count)).backward()
            for name, master in self._masters.items():
                gradient = self._shards[name].grad
                master.grad = torch.zeros_like(master) if gradient is None else gradient.to_local()
            square = sum(
                float(torch.linalg.vector_norm(m.grad, dtype=torch.float64)) ** 2 for m in self._masters.values()
            )
            every: list[Any] = [None] * self._ranks
            distributed.all_gather_object(every, (sums, square, measured))
            all_sums, squares, all_measured = zip(*every, strict=True)
            for each in all_measured:
                stats.absorb(each)
            return means([each for own in all_sums for each in own], count), sum(squares) ** 0.5

        return self._updater.step(backward if count else None)

    def masters(self) -> Arrays:
        return {name: master.cpu().numpy() for name, master in self._masters.items()}

    def save(self, folder: Path) -> None:
        self._updater.save(folder)

    def load(self, folder: Path) -> None:
        self._updater.load(folder)

    def _loss(
        self, batch: MicroBatch, loss: Loss, sums: list[dict[str, float]], real: bool, outer: dict[str, Tensor]
    ) -> Any:
        policy = self._policy
        policy.network.bind(outer)
        features = policy.network.features(batch)
        # Logits are computed again in the backward pass, so that a batch's never exist all at once.
        parts = [
            checkpoint(chunk.sums, policy, loss, self._temperature, features[chunk.span], use_reentrant=False)
            for chunk in chunks(policy, batch)
        ]
        sums += [{name: float(value.detach()) for name, value in part.items()} for part in parts if real]
        return sum(part["loss"] for part in parts)


class _Unit(nn.Module):
    """Weights that FSDP gathers together. They are merged and quantised while they are whole."""

    def __init__(self, policy: Policy, tensors: Mapping[str, Tensor], adapter: Adapted | None) -> None:
        super().__init__()
        self._policy, self._names, self._adapter = policy, list(tensors), adapter
        self.held = nn.ParameterList(
            nn.Parameter(tensor.to(policy.master_dtype), not adapter or name not in policy.parameters)
            for name, tensor in tensors.items()
        )

    def named(self) -> dict[str, Tensor]:
        return dict(zip(self._names, self.held, strict=True))

    def forward(self, compute: Callable[..., Any], *inputs: Tensor) -> Any:
        def run(*inputs: Tensor) -> Any:
            held = self.named()
            base = {name: weight for name, weight in held.items() if name in self._policy.parameters}
            weights = replace(self._adapter, base=base, factors=held) if self._adapter else base
            return compute(self._policy.working(weights), *inputs)

        return checkpoint(run, *inputs, use_reentrant=False) if inputs and self._policy.spec.recompute else run(*inputs)


class _Rows(Sharding):
    def __init__(self, rank: int, ranks: int, shards: Mapping[Tensor, DTensor]) -> None:
        self.rank, self._ranks, self._shards = rank, ranks, shards

    def shape(self, master: Tensor) -> torch.Size:
        return self._shards[master].shape

    def rows(self, master: Tensor) -> range:
        start = self.rank * -(-self.shape(master)[0] // self._ranks)
        return range(start, start + len(master))

    def whole(self, master: Tensor, own: Tensor) -> Tensor:
        like = self._shards[master]
        spread = DTensor.from_local(own, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
        return spread.full_tensor()
